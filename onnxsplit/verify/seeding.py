"""Giving random nodes a seed, so that a model and its parts draw the same numbers."""

import zlib
from dataclasses import replace
from typing import TypeVar

from onnx import FunctionProto, NodeProto, helper

from ..graph.operators import is_random
from ..model.model import Item, Model, copy_of
from ..model.read import make_item
from ..model.walk import all_nodes, attribute, every_node

Holder = TypeVar("Holder", NodeProto, FunctionProto)


def needs_seeds(model: Model) -> bool:
    """Tell whether any random node, in the graph or in a function, lacks a seed."""
    in_functions = any(_unseeded(item.proto) for item in model.functions)
    return in_functions or any(_unseeded(item.proto) for item in model.nodes)


def has_random_nodes(model: Model) -> bool:
    return any(map(is_random, every_node(model)))


def seeded(model: Model) -> Model:
    """Return the model with a seed for each random node that lacks one.

    The seed depends only on the node's operator, since rewrites change its names.
    """
    return replace(
        model,
        nodes=[_seed(model, item) for item in model.nodes],
        functions=[_seed(model, item) for item in model.functions],
    )


def _unseeded(holder: NodeProto | FunctionProto) -> list[NodeProto]:
    """Return the random nodes within a node or a function that have no seed of their own.

    A seed that refers to a function's attribute does not count, since a call may leave that out.
    """
    nodes = holder.node if isinstance(holder, FunctionProto) else [holder]
    return [n for n in all_nodes(nodes) if is_random(n) and attribute(n, "seed") is None]


def _seed(model: Model, item: Item[Holder]) -> Item[Holder]:
    """Return a node or a function with its random nodes seeded.

    Where a seed refers to an attribute of the function, that attribute gets a default instead.
    """
    if not _unseeded(item.proto):
        return item
    holder = copy_of(item.proto)
    for node in _unseeded(holder):
        number = zlib.crc32(node.op_type.encode()) % 2**20
        seed = number if "Dropout" in node.op_type else float(number)
        referred = next(
            (each.ref_attr_name for each in node.attribute if each.name == "seed"), None
        )
        if referred is None:
            node.attribute.append(helper.make_attribute("seed", seed))
        elif isinstance(holder, FunctionProto) and referred in holder.attribute:
            holder.attribute.remove(referred)
            holder.attribute_proto.append(helper.make_attribute(referred, seed))
    return make_item(holder, model.store)
