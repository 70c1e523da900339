"""Carrying out a list of rewrites, and proposing the finest one for a node."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from ..graph.analysis import Analysis
from ..model.model import Model, called_id
from ..units import format_size, plural
from .dedupe import dedupe
from .editor import Editor
from .forest import FORESTS, divide_forest, finishing_steps
from .inline import callee, inline
from .open_if import finest_opening, open_if
from .request import Indivisible, Rewrite
from .slices import EXACT_OPERATORS, count_channels, slice_operator
from .strip import strip
from .trees import Trees
from .twins import Twins

_LARGEST_GRAIN = 1024


@dataclass(frozen=True)
class Applied:
    request: Rewrite
    summary: str
    exact: bool = True
    """Whether the results keep every bit."""
    pieces: tuple[str, ...] = ()
    """A value that each new piece defines."""


def apply_rewrites(
    model: Model, requests: Iterable[Rewrite], twins: Twins | None = None
) -> tuple[Model, list[Applied]]:
    applied = []
    for whole, group in groupby(requests, lambda request: request.kind in ("strip", "dedupe")):
        if not whole:
            editor = Editor(model)
            applied += [_divide(editor, request) for request in group]
            model = editor.finish()
            continue
        for request in group:
            before = _size(model)
            twins = twins or Twins(model.store)
            model = strip(model) if request.kind == "strip" else dedupe(model, twins)
            saved = format_size(max(before - _size(model), 0))
            applied.append(Applied(request, f"{request.kind} saved {saved}"))
    return model, applied


def is_wrapper(analysis: Analysis, step: int) -> bool:
    flow = analysis.flow
    return flow.ops[step] == "If" or called_id(flow.nodes[step]) in flow.functions.items


def looks_divisible(analysis: Analysis, step: int) -> bool:
    """Judge by a node's form alone, without reading its weights or trees."""
    node, editor = analysis.flow.nodes[step], Editor(analysis.model)
    try:
        if node.op_type in FORESTS:
            return bool(finishing_steps(editor, node))
        return count_channels(editor, node) > 1
    except Indivisible:
        return False


def finest(analysis: Analysis, step: int, pieces: int) -> Rewrite:
    """Return the rewrite that opens a wrapper, or divides another node into about `pieces`."""
    node, editor = analysis.flow.nodes[step], Editor(analysis.model)
    target = next(iter(analysis.flow.writes[step]), "")
    if node.op_type == "If":
        return finest_opening(editor, target, analysis)
    if is_wrapper(analysis, step):
        callee(editor, node)
        return Rewrite("inline", target)
    if node.op_type in FORESTS:
        length, request = Trees(node, editor.store).count, Rewrite("forest", target)
    else:
        typed = analysis.types.get(target)
        rank = {target: (typed.element, (None,) * len(typed.dims))} if typed and typed.dims else {}
        length, request = count_channels(editor, node), Rewrite("slice", target, types=rank)
    # Grains are powers of two, so that some grain agrees with any quantisation block.
    grain = 1 << max(length // pieces, 1).bit_length() - 1
    fault = Indivisible("it has only one channel or tree")
    while grain < length:
        try:
            _divide(editor, replace(request, cuts=(grain,)))
            return replace(request, cuts=tuple(range(grain, length, grain)))
        except Indivisible as error:
            if request.kind == "forest" or grain >= _LARGEST_GRAIN:
                raise
            fault, grain = error, 2 * grain
    raise fault


def _divide(editor: Editor, request: Rewrite) -> Applied:
    item, name = editor.producers[request.target], request.target
    op_type, count = item.proto.op_type, plural(len(request.cuts) + 1, "piece")
    if request.kind == "inline":
        pieces = inline(editor, item, name)
        return Applied(request, f"inlined the call of {op_type!r} at {name!r}", True, tuple(pieces))
    if request.kind == "open":
        pieces, typed = open_if(editor, item, request)
        request = replace(request, types={name: request.types[name] for name in typed})
        return Applied(request, f"opened If {name!r} into {count}", True, tuple(pieces))
    divide = divide_forest if request.kind == "forest" else slice_operator
    pieces = divide(editor, item, request)
    summary = f"sliced {op_type} {name!r} into {count}"
    return Applied(request, summary, op_type in EXACT_OPERATORS, tuple(pieces))


def _size(model: Model) -> int:
    return model.size + model.header.ByteSize()
