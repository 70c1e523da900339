"""Finding a tensor's external data, and refusing to look outside the model's folder."""

import os
from pathlib import Path

from onnx import TensorProto

from ..errors import InputError
from ..folder.hub import blob_stores
from ..folder.manifest import real_path
from .payload import FileRange
from .tensors import byte_size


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
