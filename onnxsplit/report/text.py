"""Laying out text, and escaping a model's names so they cannot act as control codes or HTML."""

import html
import textwrap
from collections.abc import Sequence

WIDTH = 100


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a model stays text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def printable_lines(text: str) -> str:
    """Spell out control characters, but keep the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def html_text(text: str) -> str:
    return html.escape(printable(text))


def shortened(name: str, width: int) -> str:
    """Return a printable name of at most `width` characters.

    A long name keeps its end, which is what tells it from its neighbours.
    """
    name = printable(name)
    return name if len(name) <= width else "..." + name[3 - width :]


def columns(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Return a line for each row, in aligned columns. `align` has a `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, align, widths, strict=True)).rstrip()
        for row in rows
    ]


def wrapped(text: str) -> list[str]:
    """Return the lines of a printable paragraph, with all but the first indented."""
    return textwrap.wrap(
        printable(text),
        WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
