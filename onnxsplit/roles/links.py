"""Finding the outputs that may feed an input at the next step, by following the input's values.

As in a decoder's own names, the input is called the *past* and the output the *present*.
"""

import heapq
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..graph.flow import Flow
from ..graph.interface import port_of
from ..graph.operators import SHAPE_READERS
from .slots import keeper
from .uses import REARRANGE, uses_of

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
    products = (use.node for use in uses if use.node.op_type == "MatMul" and use.slot)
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
    slot, here = list(node.input).index(name), Link(link.past, "", link.how, reader, name)
    if (keeps := keeper(node.domain, node.op_type)) and slot in keeps.pairs and is_first:
        made = node.output[keeps.pairs[slot] :][:1]
        yield from ((each, here._replace(how="operator")) for each in made)
    elif node.op_type == "Concat" and not is_first:  # layers, or keys and values, are stacked again
        yield node.output[0], link
    elif slot:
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
