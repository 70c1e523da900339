"""Showing a plan as one self-contained HTML page, which has no script and fetches nothing."""

from collections.abc import Sequence

from ..units import format_size, plural
from .figures import PlanFigures
from .picture import plan_picture
from .table import headline, part_rows, remarks
from .text import html_text

GENERATOR = '<meta name="generator" content="onnxsplit">'
"""The mark by which an earlier page is known, and may be replaced."""
_MOST_NAMES = 50
_STYLE = """
body { font: 15px/1.5 sans-serif; color: #24292f; max-width: 900px;
  margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em } h2 { font-size: 1.1em; margin-top: 1.6em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15em .9em; text-align: right; border-bottom: 1px solid #d0d7de }
pre { background: #f0f3f6; padding: .8em 1em; white-space: pre-wrap }
h1, p, li, pre, summary { overflow-wrap: anywhere }
"""


def plan_html(plan: PlanFigures) -> str:
    """Return the HTML of a plan's picture, table of parts and remarks, for a page or a notebook."""
    heading, *rows = part_rows(plan)
    table = _row("th", heading) + "".join(_row("td", row) for row in rows)
    notes = "".join(f"<p>{html_text(remark)}</p>" for remark in remarks(plan))
    return f"{plan_picture(plan)}<table>{table}</table>{notes}"


def plan_page(plan: PlanFigures, verdict: str, appendix: str = "") -> str:
    """Return a whole page for a plan, with the plain texts `verdict` above and `appendix` below."""
    title = html_text(headline(plan))
    cuts = "".join(map(_boundary, [plan] * len(plan.boundaries), range(len(plan.boundaries))))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{GENERATOR}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style></head>
<body><h1>{title}</h1>{_preformatted(verdict)}{plan_html(plan)}
{cuts and "<h2>What crosses each cut</h2>"}{cuts}{_preformatted(appendix)}</body></html>
"""


def _boundary(plan: PlanFigures, cut: int) -> str:
    """Return a collapsible list of the tensors that cross one cut."""
    names = plan.boundaries[cut]
    listed = "".join(f"<li><code>{html_text(name)}</code></li>" for name in names[:_MOST_NAMES])
    more = f"<li>and {len(names) - _MOST_NAMES:,} more</li>" if len(names) > _MOST_NAMES else ""
    amount = f"{plural(len(names), 'tensor')}, {format_size(plan.parts[cut].crossing_bytes)}"
    where = f"{plan.cuts[cut].kind} {html_text(plan.cuts[cut].place)}"
    state = " open" if sum(map(len, plan.boundaries)) <= 20 else ""
    return (
        f"<details{state}><summary>Part {cut} to part {cut + 1}: {where}; {amount}</summary>"
        f"<ul>{listed}{more}</ul></details>"
    )


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _preformatted(text: str) -> str:
    return text and "<pre>" + "\n".join(map(html_text, text.split("\n"))) + "</pre>"
