"""Showing a plan as an SVG picture, and as one HTML page that has no script and fetches nothing."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from ..units import format_size, plural
from .table import PlanFigures, cost_format, headline, part_rows, remarks
from .text import html_text

_WIDTH, _LEFT, _RIGHT = 900, 76, 16
_PANEL, _GAP, _TOP = 84, 34, 44
_WIRING = 130
_INK, _FAINT, _BAND, _CUT = "#24292f", "#6e7781", "#f0f3f6", "#cf222e"
_SIZE, _COST, _CROSSING = "#0969da", "#bc4c00", "#1a7f37"
_MOST_LABELS, _LOG_RANGE = 16, 10_000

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


def plan_picture(plan: PlanFigures) -> str:
    """Return an SVG of the weight, cost and crossing bytes along the model, and the wiring."""
    outline = plan.outline
    tasks = max(outline.positions[-1], 1)

    def x(position: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * position / tasks

    xs, cuts = [x(p) for p in outline.positions], [x(cut) for cut in outline.cuts]
    tops = [_TOP + panel * (_PANEL + _GAP) for panel in range(3)]
    bottom = tops[-1] + _PANEL
    shapes = [
        *_bands(cuts, bottom),
        *(_line(cut, 22, cut, bottom, _CUT, 'stroke-dasharray="4 3"') for cut in cuts[1:-1]),
        *_running_total(xs, outline.size, tops[0], _SIZE, "Weight so far", format_size),
        *_running_total(xs, outline.cost, tops[1], _COST, "Cost so far", cost_format(plan)),
        *_crossing(xs, outline.crossing, tops[2]),
        _text(_LEFT, bottom + 16, "first node", _FAINT),
        _text(_WIDTH - _RIGHT, bottom + 16, f"node {tasks:,}", _FAINT, "end"),
        *_wiring(plan, bottom + 44),
    ]
    height = bottom + 44 + _WIRING
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'style="max-width:{_WIDTH}px;width:100%;font:12px sans-serif">'
        f"<title>{html_text(plan.model)} in {plural(len(plan.parts), 'part')}</title>"
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>{"".join(shapes)}</svg>'
    )


def _bands(cuts: Sequence[float], bottom: float) -> Iterable[str]:
    """Shade every other part, and label each one that is wide enough."""
    for part, (left, right) in enumerate(pairwise(cuts)):
        if part % 2 == 0:
            yield _box(left, 4, right - left, bottom - 4, _BAND)
        if right - left > 14:
            label = f"part {part}" if right - left > 48 else str(part)
            yield _text((left + right) / 2, 17, label, _INK, "middle")


def _running_total(
    xs: Sequence[float],
    totals: Sequence[float],
    top: float,
    colour: str,
    title: str,
    spell: Callable[[float], str],
) -> Iterable[str]:
    """Draw a panel with a running total as an area. `spell` formats the highest value."""
    most = max(totals) or 1
    ys = [top + _PANEL * (1 - total / most) for total in totals]
    yield from _axes(top, title, spell(max(totals)), "0")
    yield _area([*zip(xs, ys, strict=True), (xs[-1], top + _PANEL), (xs[0], top + _PANEL)], colour)


def _crossing(
    xs: Sequence[float], spans: Sequence[tuple[float, float]], top: float
) -> Iterable[str]:
    """Draw, on a log scale, the most (light) and fewest (dark) bytes that cross in each span."""
    amounts = [amount for span in spans for amount in span if amount] or [1.0]
    low, high = max(min(amounts) / 2, max(amounts) / _LOG_RANGE), max(amounts)
    yield from _axes(top, "Bytes crossing (log scale)", format_size(high), format_size(low))
    for side in (1, 0):
        points = [(xs[0], top + _PANEL)]
        for (left, right), span in zip(pairwise(xs), spans, strict=True):
            y = top + _PANEL * math.log(high / max(span[side], low)) / math.log(high / low)
            points += [(left, y), (right, y)]
        yield _area([*points, (xs[-1], top + _PANEL)], _CROSSING, outlined=False)


def _wiring(plan: PlanFigures, top: float) -> Iterable[str]:
    """Draw the parts in a row, with an arc from each to those that read it."""
    count, base = len(plan.parts), top + _WIRING - 44
    pitch = (_WIDTH - _LEFT - _RIGHT) / count
    centres = [_LEFT + pitch * (index + 0.5) for index in range(count)]
    labelled = count <= _MOST_LABELS
    yield _text(_LEFT, top, "Wiring", _INK)
    emitter: dict[str, int] = {}
    for index, part in enumerate(plan.parts):
        links = Counter(emitter[name] for name in part.inputs if name in emitter)
        for source, tensors in links.items():
            left, right = centres[source] + pitch / 8, centres[index] - pitch / 8
            rise = 36 + 110 * (index - source - 1) / max(count - 2, 1)
            names = ", ".join(name for name in part.inputs if emitter.get(name) == source)
            yield (
                f'<path d="M{left:.1f} {base}Q{(left + right) / 2:.1f} {base - rise:.1f} '
                f'{right:.1f} {base}" fill="none" stroke="{_FAINT}">'
                f"<title>{html_text(names[:400])}</title></path>"
            )
            if count <= _MOST_LABELS // 2:
                y = base - rise / 2 - 3
                yield _text((left + right) / 2, y, plural(tensors, "tensor"), _FAINT, "middle")
        emitter |= dict.fromkeys(part.outputs, index)
        yield _box(centres[index] - 0.42 * pitch, base, 0.84 * pitch, 36, _SIZE)
        if labelled:
            yield _text(centres[index], base + 15, f"part {index}", "#fff", "middle")
        if count <= _MOST_LABELS * 3 // 4:
            yield _text(centres[index], base + 29, format_size(part.size), "#fff", "middle")


def _axes(top: float, title: str, highest: str, lowest: str) -> Iterable[str]:
    yield _text(_LEFT + 4, top - 6, title, _INK)
    yield _text(_LEFT - 6, top + 9, highest, _FAINT, "end")
    yield _text(_LEFT - 6, top + _PANEL, lowest, _FAINT, "end")
    yield _line(_LEFT, top + _PANEL, _WIDTH - _RIGHT, top + _PANEL, _FAINT)


def _area(points: Iterable[tuple[float, float]], colour: str, outlined: bool = True) -> str:
    spelled = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    stroke = colour if outlined else "none"
    return f'<polygon points="{spelled}" fill="{colour}" fill-opacity=".3" stroke="{stroke}"/>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, style: str = "") -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{colour}" {style}/>'


def _text(x: float, y: float, text: str, colour: str, anchor: str = "start") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    halo = "" if colour == "#fff" else ' stroke="#fff" stroke-width="3" paint-order="stroke"'
    return f'<text {place} fill="{colour}"{halo}>{html_text(text)}</text>'
