"""The files of compiled code that EPContext nodes name. Each goes wherever its node does."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePosixPath

from onnx import NodeProto

from ..errors import InputError
from ..folder.publish import is_a_name_of_ours
from .external import DataFiles
from .model import Model
from .walk import all_nodes, attribute, every_node


def context_nodes(model: Model) -> list[NodeProto]:
    if all(each.domain != "com.microsoft" for each in model.header.opset_import):
        return []
    return [node for node in every_node(model) if _is_a_context(node)]


def context_names(nodes: Iterable[NodeProto]) -> list[str]:
    """Return the files' paths, from the model's folder. By default a node embeds its code."""
    apart = (node for node in nodes if _is_a_context(node) and not attribute(node, "embed_mode", 1))
    texts = filter(None, (attribute(node, "ep_cache_context") for node in apart))
    return list(dict.fromkeys(PurePosixPath(os.fsdecode(text)).as_posix() for text in texts))


def with_context_files(model: Model) -> Model:
    """Find the files beside a model, and count each in the size of its node."""
    if not (model.path and (names := context_names(context_nodes(model)))):
        return model
    for name in names:
        if "\\" in name or ".." in PurePosixPath(name).parts or is_a_name_of_ours(name):
            raise InputError(
                f"{model.name!r} names {name!r} as its compiled code, and no file beside the parts "
                "can have that name. Compile the model again, under another name or with "
                "`ep.context_embed_mode=1`."
            )
    files = {name: DataFiles(model.path).whole(name) for name in names}
    for item in model.nodes:
        item.size += sum(files[name].size for name in context_names(all_nodes([item.proto])))
    for function in model.functions:
        named = context_names(all_nodes(function.proto.node))
        function.size += sum(files[name].size for name in named)
    return replace(model, context_files=files)


def borrows_its_code(nodes: Iterable[NodeProto]) -> bool:
    """Tell whether some nodes have their code in a main node's context, and none is that node."""
    are_main = [attribute(node, "main_context", 1) for node in nodes if _is_a_context(node)]
    return bool(are_main) and not any(are_main)


def _is_a_context(node: NodeProto) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "EPContext")
