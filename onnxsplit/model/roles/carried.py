"""Finding which inputs are caches or states, of what kind, and which output feeds each.

As in a decoder's own names, the input is called the *past* and the output the *present*.

Each input has candidate links to outputs, from the graph and from names. They are judged in turn by
the sizes that `Sizes` traces, and the first that holds decides the kind. docs/roles.rst describes
the kinds.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from onnx import TensorProto

from ...inputs.roles import (
    APPENDED_CACHE,
    CACHE,
    CARRIED,
    FIXED,
    FIXED_LENGTH_CACHE,
    STATE,
    TRIMMED_CACHE,
    WINDOWED_CACHE,
    Corrections,
    Role,
)
from ..files.model import attribute
from ..graph.flow import Flow, port_of
from ..graph.operators import SHAPE_READERS, WRITE_IN_PLACE, keeper
from . import names
from .readers import REARRANGE, uses_of
from .sizes import Dims, Sizes

_CONVERT = {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Squeeze"}
_CONVERT |= {"Transpose", "Unsqueeze"}
_MOVE = _CONVERT | {"Gather", "Slice", "Split"}
_SCATTERS = {"ScatterElements", "ScatterND", "TensorScatter"}


class Link(NamedTuple):
    """An input whose values reach an output, and the node that adds the new tokens to them."""

    past: str
    present: str
    how: Literal["operator", "concat", "new rows", "scatter", "unchanged", "name"]
    node: int = -1
    entering: str = ""
    """The name under which the input's values enter that node."""
    sliced: bool = False
    """Whether some of that node's result is dropped on the way to the output."""


def links_from(flow: Flow, past: str) -> Iterator[Link]:
    """Yield a link to each output that may feed an input.

    These are only candidates. The sizes must show which of them are caches or states.
    """
    pending = [(-1, past, Link(past, past, "unchanged"))]
    seen = {past}
    while pending:  # in the file's order, so that a stack of caches is known by its first layer
        _, name, link = heapq.heappop(pending)
        if name != past and _looks_alike(flow, past, name):
            yield link._replace(present=name)
        for reader in flow.readers.get(name, ()):
            for made, onward in _onward(flow, reader, name, link):
                if made and made not in seen:
                    seen.add(made)
                    heapq.heappush(pending, (reader, made, onward))
                    if onward.how == "concat" and onward.node == reader:
                        yield from _new_rows(flow, onward)


def new_operand(flow: Flow, link: Link) -> str:
    """Return the value that brings the new tokens to a link's node."""
    node = flow.nodes[link.node]
    if link.how == "scatter":
        return node.input[1 if node.op_type == "TensorScatter" else -1]
    return node.input[0 if link.how == "operator" else -1]


def is_attended_to(flow: Flow, link: Link) -> bool:
    """Tell whether the model works on a link's values, besides handing them back."""
    needed = flow.ancestors([link.present]) | {link.node}
    passed_by = [link.past, link.entering, *flow.writes[link.node], link.present]
    readers = (reader for name in passed_by for reader in flow.readers.get(name, ()))
    return any(r not in needed and flow.ops[r] not in SHAPE_READERS for r in readers)


def is_weighed(flow: Flow, link: Link) -> bool:
    """Tell whether an activation is multiplied by the result of a link's node.

    Attention does that with its keys and values.
    """
    uses = uses_of(flow, flow.nodes[link.node].output[0], REARRANGE | _CONVERT | {"Mul"})
    products = (use.node for use in uses if use.node.op_type == "MatMul" and use.place)
    return any(node.input[0] not in flow.constants for node in products)


def feeds_itself(flow: Flow, link: Link) -> bool:
    """Tell whether the new tokens are made from the old, as when a model appends to its prompt."""
    readers = flow.readers[link.entering]
    before = flow.ancestors([new_operand(flow, link)])
    return any(r in before and flow.ops[r] not in SHAPE_READERS for r in readers)


def _onward(flow: Flow, reader: int, name: str, link: Link) -> Iterator[tuple[str, Link]]:
    """Yield each output of a node that still holds a value's elements, with its link so far."""
    node, is_first = flow.nodes[reader], link.how == "unchanged"
    if name not in node.input:
        return
    place, here = list(node.input).index(name), Link(link.past, "", link.how, reader, name)
    if (keeps := keeper(node.domain, node.op_type)) and place in keeps.pairs and is_first:
        made = node.output[keeps.pairs[place] :][:1]
        yield from ((each, here._replace(how="operator")) for each in made)
    elif node.op_type == "Concat" and not is_first:  # layers, or keys and values, are stacked again
        yield node.output[0], link
    elif place:
        return
    elif node.op_type == "Concat" and len(node.input) > 1:
        if node.input[-1] not in flow.constants:
            yield node.output[0], here._replace(how="concat")
    elif node.op_type in _SCATTERS:
        yield node.output[0], here._replace(how="scatter") if is_first else link
    elif node.op_type in _MOVE:
        sliced = link.sliced or node.op_type in ("Gather", "Slice", "Split")
        yield from ((each, link._replace(sliced=sliced)) for each in node.output)


def _new_rows(flow: Flow, link: Link) -> Iterator[Link]:
    """Yield a link to each output that holds just what a Concat adds, perhaps in another type."""
    name = new_operand(flow, link)
    while name in flow.producer and flow.ops[flow.producer[name]] in _CONVERT:
        name = flow.nodes[flow.producer[name]].input[0]
    pending = [name]
    while pending:
        name = pending.pop()
        if name in flow.producer and _looks_alike(flow, link.past, name):
            yield link._replace(present=name, how="new rows")
        nodes = (flow.nodes[reader] for reader in flow.readers.get(name, ()))
        pending += [n.output[0] for n in nodes if n.op_type in _CONVERT and n.input[0] == name]


def _looks_alike(flow: Flow, past: str, name: str) -> bool:
    """Tell whether a value is an output of an input's type and rank, as far as that is declared."""
    if name not in flow.declared_outputs:
        return False
    fed, made = port_of(flow.declared_inputs[past]), port_of(flow.declared_outputs[name])
    same_rank = fed.shape is None or made.shape is None or len(fed.shape) == len(made.shape)
    return same_rank and made.type in (fed.type, "unknown", "tensor(undefined)")


class Carried(NamedTuple):
    """An input that an output feeds at the next step."""

    kind: str
    output: str
    past: int | None = None
    """The input's axis for the past, if it has one."""
    new: int | None = None
    """The size that the new tokens have where they are added to the input, if it is known."""
    window: int | None = None


def candidate_links(flow: Flow, name: str, given: Mapping[str, Any]) -> list[Link]:
    """Return the links by which an input may be carried, those with the best evidence first.

    `given` is the caller's correction for that input.
    """
    if given.get("kind", STATE) not in (*CARRIED, FIXED) or given.get("output", "") is None:
        return []
    if given.get("kind") == FIXED and "output" not in given:
        return []
    named = given.get("output") or _named(flow, name)
    links = [link for link in links_from(flow, name) if given.get("output") in (None, link.present)]
    if named in flow.declared_outputs:
        links.append(Link(name, named, "name"))

    def rank(link: Link) -> tuple[int, bool]:
        weakness = {"name": 2, "unchanged": 1 if link.present == named else 3}.get(link.how, 0)
        return weakness, link.present != named

    return sorted(links, key=rank)


def find_carried(
    flow: Flow, sizes: Sizes, candidates: Mapping[str, Sequence[Link]], corrections: Corrections
) -> dict[str, Carried]:
    """Return the inputs that outputs feed, each by the first of its candidate links that holds.

    If the model only hands them all on unchanged, and the caller named none, return none.
    """
    found: dict[str, Carried] = {}
    taken: set[str] = set()
    for name, links in candidates.items():
        for link in links:
            if link.present in taken and name not in corrections:
                continue
            vouched = name in corrections or link.present == _named(flow, name)
            if carried := _judged(flow, sizes, link, vouched, name in corrections):
                found[name] = carried
                taken.add(link.present)
                break
    grown_by = {each.new for each in found.values() if each.kind != APPENDED_CACHE} - {None}
    # An appended cache that follows another length than the rest belongs to the encoder's input.
    for name, each in found.items():
        follows = any(each.new == new or each.new in sizes.met_by(new) for new in grown_by)
        if each.kind == APPENDED_CACHE and sizes.is_free(each.new) and grown_by and not follows:
            found[name] = Carried(FIXED, each.output, each.past)
    for name, each in found.items():  # the caller's `states` hand on each output as it is
        is_given_with_no_kind = name in corrections and "kind" not in corrections[name]
        if each.kind in (APPENDED_CACHE, FIXED) and is_given_with_no_kind:
            found[name] = Carried(STATE, each.output, None, each.new)
    is_a_sequence = any(each.kind != FIXED or name in corrections for name, each in found.items())
    return found if is_a_sequence else {}


def extends_in_place(flow: Flow, role: Role) -> bool:
    """Tell whether a cache can be extended in place, in a buffer that is longer than the cache.

    GroupQueryAttention allows that, since it takes the length from its other inputs. No other node
    may see the buffer.
    """
    node = flow.producer.get(role.output or "")
    if node is None or flow.ops[node] != "GroupQueryAttention" or role.output in flow.readers:
        return False
    element = flow.declared_inputs[role.name].type.tensor_type.elem_type
    is_float = element in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    usual = is_float and role.kind == CACHE
    return (
        usual and flow.readers.get(role.name) == [node] and role.name not in flow.declared_outputs
    )


def _named(flow: Flow, name: str) -> str | None:
    """Return the output whose name suggests that it feeds an input, if there is one."""
    outputs = flow.declared_outputs
    return names.present_of(name, outputs) or names.successor_of(name, outputs)


def _judged(flow: Flow, sizes: Sizes, link: Link, vouched: bool, given: bool) -> Carried | None:
    """Return how a link carries its input, or None if the link does not hold.

    `vouched` is whether the names or the caller agree with the link, and `given` whether the caller
    corrected the input's role.
    """
    match link.how:
        case "unchanged":
            return Carried(FIXED, link.present)
        case "operator":
            return _by_operator(flow, sizes, link)
        case "scatter":
            return _by_scatter(flow, sizes, link, vouched)
        case "name":
            firm = given or link.present == names.present_of(link.past, flow.declared_outputs)
            return _by_shapes(flow, sizes, link, firm)
    return _by_concat(flow, sizes, link, vouched)


def _by_operator(flow: Flow, sizes: Sizes, link: Link) -> Carried | None:
    """Judge a link through an operator that keeps a cache or a state, such as an LSTM."""
    node = flow.nodes[link.node]
    keeps = keeper(node.domain, node.op_type)
    assert keeps is not None
    new = _size(sizes.of(new_operand(flow, link)), keeps.new[1])
    if keeps.past is None:
        return Carried(STATE, link.present, None, new)
    if (axis := _axis_in_input(sizes, link, keeps.past)) is None:
        return None
    if attribute(node, "sliding_window_cache"):
        window = attribute(node, "local_window_size")
        return Carried(WINDOWED_CACHE, link.present, axis, new, window)
    before = sizes.of(link.past)
    if attribute(node, "past_present_share_buffer"):
        kind = FIXED_LENGTH_CACHE
    elif before is None or sizes.is_free(before[axis]):
        kind = TRIMMED_CACHE if link.sliced else CACHE
    elif node.op_type in WRITE_IN_PLACE or _size(sizes.of(link.present), axis) == before[axis]:
        kind = STATE if link.sliced else FIXED_LENGTH_CACHE
    else:
        kind = APPENDED_CACHE
    return Carried(kind, link.present, None if kind == STATE else axis, new)


def _by_concat(flow: Flow, sizes: Sizes, link: Link, vouched: bool) -> Carried | None:
    """Judge a link through a Concat.

    Unless it is `vouched` for, the model must also use the result as attention uses a cache.
    """
    along = attribute(flow.nodes[link.node], "axis", 0)
    before, axis = sizes.of(link.past), _axis_in_input(sizes, link, along)
    if before is None or axis is None:
        return None
    length, after = before[axis], _size(sizes.of(link.present), axis)
    new = _size(sizes.of(new_operand(flow, link)), along)
    brings_tokens = sizes.is_free(new) and new not in before
    if link.how == "new rows" or (link.sliced and after == new != length):
        kind = APPENDED_CACHE
    elif sizes.is_free(length):
        kind = TRIMMED_CACHE if link.sliced else CACHE
    else:
        kind = STATE if link.sliced else APPENDED_CACHE
    if kind == STATE and after not in (None, length):
        return None
    if not vouched:
        dim, new_dim = sizes.dim_of.get(length or 0), sizes.dim_of.get(new or 0)
        stacks_rows = axis == 0 and (dim == new_dim or len(before) < 3)
        joins_features = not (sizes.is_free(length) or brings_tokens or (2 <= axis < len(before)))
        if names.is_a_batch(dim) or not is_attended_to(flow, link):
            return None
        if (stacks_rows or joins_features) and not is_weighed(flow, link):
            return None
        if not brings_tokens and feeds_itself(flow, link):
            return None
    return Carried(kind, link.present, None if kind == STATE else axis, new)


def _by_scatter(flow: Flow, sizes: Sizes, link: Link, vouched: bool) -> Carried | None:
    """Judge a link through a scatter, which may write new rows into a cache of a fixed length."""
    before, rows = sizes.of(link.past) or (), sizes.of(new_operand(flow, link)) or ()
    is_sure = vouched or flow.ops[link.node] == "TensorScatter"
    if not is_sure and (
        len(before) < 3 or not is_attended_to(flow, link) or feeds_itself(flow, link)
    ):
        return None
    unlike = [k for k, size in enumerate(rows) if len(rows) == len(before) and size != before[k]]
    axis = next(reversed(unlike), None)  # an earlier one is the batch
    return Carried(FIXED_LENGTH_CACHE, link.present, axis, None if axis is None else rows[axis])


def _by_shapes(flow: Flow, sizes: Sizes, link: Link, firm: bool) -> Carried | None:
    """Judge a link that only names or the caller suggest, as across an If, by the two shapes.

    Unless the link is `firm`, the shapes must fit a growing cache or a state.
    """
    before, after = sizes.of(link.past) or (), sizes.of(link.present) or ()
    free = [k for k, size in enumerate(before) if sizes.is_free(size)]
    along_time = [k for k in free if names.is_along_time(sizes.dim_of[before[k] or 0])]
    if names.is_an_encoders(link.past) and firm:
        return Carried(FIXED, link.present, next(iter(along_time or free[1:]), None))
    changes = {
        k: (old, now)
        for k, (old, now) in enumerate(zip(before, after, strict=False))
        if old and now and old != now and now not in sizes.met_by(old) and len(before) == len(after)
    }
    for axis, (old, now) in changes.items():
        if axis in free and (sizes.is_free(now - old) or 0 < now - old < 64):
            return Carried(CACHE, link.present, axis, now - old)
    if not firm:
        fits = len(before) == len(after) and len(free) < 2 and not changes.keys() - {*free}
        return Carried(STATE, link.present) if fits and not along_time else None
    for axis, (old, now) in changes.items() if _is_worked_on(flow, link.past) else ():
        if axis not in free:
            return Carried(APPENDED_CACHE, link.present, axis, now - old if now > old else now)
        if axis in (along_time or free[1:]):
            kind = APPENDED_CACHE if sizes.is_free(now) or now == 1 else TRIMMED_CACHE
            return Carried(kind, link.present, axis, now if kind == APPENDED_CACHE else None)
    unseen = [k for k in along_time or free[1:] if _size(after, k) is None]
    if unseen and link.present == names.present_of(link.past, flow.declared_outputs):
        return Carried(CACHE, link.present, unseen[0])  # a sequence checks that it does grow
    return Carried(STATE, link.present)


def _is_worked_on(flow: Flow, name: str) -> bool:
    """Tell whether a model does more with an input than rearrange it for an output."""
    ops = {use.node.op_type for use in uses_of(flow, name)}
    return not ops or not ops <= REARRANGE - {"Concat", "Where"}


def _axis_in_input(sizes: Sizes, link: Link, axis: int) -> int | None:
    """Return the axis of a link's input that becomes `axis` of the value entering its node."""
    before, entering = sizes.of(link.past), sizes.of(link.entering)
    if link.entering == link.past:
        return axis % len(before) if before else axis if axis >= 0 else None
    places = [k for k, size in enumerate(before or ()) if size == _size(entering, axis)]
    if len(places) > 1 and before == entering:
        return axis % len(before or ())
    return places[0] if len(places) == 1 else None


def _size(dims: Dims | None, axis: int) -> int | None:
    return dims[axis] if dims and -len(dims) <= axis < len(dims) else None
