"""Finding the files that a model names: external data, and the compiled code of EPContext nodes."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from onnx import NodeProto, TensorProto

from ...errors import InputError
from ...folder.paths import blob_stores, real_path
from ...folder.publish import is_a_name_of_ours
from .model import Item, Model, all_nodes, attribute, every_node
from .payloads import FileRange
from .store import byte_size


class DataFiles:
    """The external data files of one model, which are found as its tensors name them."""

    def __init__(self, model_path: Path) -> None:
        self._model_name = str(model_path)
        # In a model hub's cache the model is a link into a folder of blobs, and so is its data.
        self._folders = [model_path.parent.resolve(), model_path.resolve().parent]
        self._blobs = blob_stores(self._folders[0])
        self._found: dict[str, tuple[Path, int]] = {}

    @property
    def paths(self) -> tuple[Path, ...]:
        """The real paths of the files that `locate` has found so far."""
        return tuple(path for path, _ in self._found.values())

    @property
    def locations(self) -> tuple[str, ...]:
        """The names that the model gives those files."""
        return tuple(self._found)

    def locate(self, tensor: TensorProto) -> FileRange:
        """Return the range of a file that holds a tensor's external data, or raise InputError."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self._found:
            path = self._resolve(location)
            self._found[location] = path, path.stat().st_size
        path, available = self._found[location]
        needed = byte_size(tensor.data_type, tensor.dims)
        try:
            offset, length = (int(entries.get(key) or 0) for key in ("offset", "length"))
        except ValueError:
            offset = length = -1
        if min(offset, length, *tensor.dims) < 0 or length not in (0, needed):
            raise InputError(
                f"{self._model_name!r} is damaged: the offset or length of {tensor.name!r} in "
                f"{location!r} does not fit its shape. Export the model again."
            )
        if offset + needed > available:
            raise InputError(
                f"the data file {location!r} of {self._model_name!r} is too short: it has "
                f"{available:,} bytes, and {tensor.name!r} ends at byte {offset + needed:,}. "
                "Download or copy it again (with `git lfs pull`, if it is in Git LFS)."
            )
        return FileRange(path, offset, needed)

    def whole(self, location: str) -> FileRange:
        """Return all of a file that the model names, or raise InputError."""
        return FileRange.of(self._resolve(location))

    def _resolve(self, location: str) -> Path:
        """Return a file's real path. Raise InputError if it is missing or out of bounds."""
        if not isinstance(location, str) or not location or "\0" in location:
            raise InputError(
                f"{self._model_name!r} is damaged: it names {location!r} as a data file. "
                "Export the model again."
            )
        for folder in self._folders:
            path = real_path(folder / location)
            # A link may lead to other repositories' blobs, but the model itself may not name them.
            allowed = self._folders + ([] if ".." in Path(location).parts else self._blobs)
            if os.path.isabs(location) or not any(map(path.is_relative_to, allowed)):
                raise InputError(
                    f"the data file {location!r} of {self._model_name!r} leads outside the "
                    "model's folder, so it is not read. Put the file itself beside the model."
                )
            if os.path.isfile(path):
                return path
        raise InputError(
            f"the data file {location!r} of {self._model_name!r} is missing. "
            "The model cannot run without it: put it beside the model."
        )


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
