"""Finding the files of compiled code that EPContext nodes name. Each goes with its node's part."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from onnx import NodeProto

from ..errors import InputError
from ..folder.publish import is_a_name_of_ours
from .external import DataFiles
from .model import Item, Model
from .payload import FileRange
from .walk import all_nodes, attribute, every_node


def context_nodes(model: Model) -> list[NodeProto]:
    """Return a model's EPContext nodes, including those in subgraphs and functions."""
    if all(each.domain != "com.microsoft" for each in model.header.opset_import):
        return []
    return [node for node in every_node(model) if _is_a_context(node)]


def context_names(nodes: Iterable[NodeProto]) -> list[str]:
    """Return the paths, from the model's folder, of the files of code that some nodes name.

    A node that embeds its code, as is the default, names no file.
    """
    apart = (node for node in nodes if _is_a_context(node) and not attribute(node, "embed_mode", 1))
    texts = filter(None, (attribute(node, "ep_cache_context") for node in apart))
    return list(dict.fromkeys(PurePosixPath(os.fsdecode(text)).as_posix() for text in texts))


def with_context_files(model: Model) -> Model:
    """Return the model with `context_files` set to those of its files of code that can be found.

    Each file's size is divided among the items that name it, and added to their sizes in place.
    """
    files = {}
    for name in context_names(context_nodes(model)):
        with suppress(InputError):  # only writing the parts needs them
            files[name] = _context_file(model, name)
    if not files:
        return model
    named: dict[Item[Any], list[str]] = {
        item: context_names(all_nodes([item.proto])) for item in model.nodes
    }
    named |= {item: context_names(all_nodes(item.proto.node)) for item in model.functions}
    sharers = Counter(chain(*named.values()))
    for item, names in named.items():
        item.size += sum(files[name].size // sharers[name] for name in names if name in files)
    return replace(model, context_files=files)


def check_context_files(model: Model) -> None:
    """Raise InputError unless each file of compiled code can be copied to the parts."""
    for name in context_names(context_nodes(model)):
        _context_file(model, name)


def _context_file(model: Model, name: str) -> FileRange:
    if not model.path:
        raise InputError(
            f"the ModelProto has its compiled code in {name!r}, in no known folder. "
            "Pass the model's path instead."
        )
    if "\\" in name or ".." in PurePosixPath(name).parts or is_a_name_of_ours(name):
        raise InputError(
            f"{model.name!r} names {name!r} as its compiled code, and no file beside the parts "
            "can have that name. Compile the model again, under another name or with "
            "`ep.context_embed_mode=1`."
        )
    return DataFiles(model.path).whole(name)


def borrows_its_code(nodes: Iterable[NodeProto]) -> bool:
    """Tell whether some nodes include EPContext nodes, but no main one that holds their code."""
    are_main = [attribute(node, "main_context", 1) for node in nodes if _is_a_context(node)]
    return bool(are_main) and not any(are_main)


def _is_a_context(node: NodeProto) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "EPContext")
