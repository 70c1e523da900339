"""Reading the inputs that a user supplies, and checking them against what a model declares."""

import os
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, InputTypeError, suggest
from ..units import first_few
from .values import Port, element_of, is_native, numpy_type

Feeds = Mapping[str, Any]
FeedSource = Feeds | str | os.PathLike[str]

_FORMATS = "Give an .npz with one array per input, an .npy, or a test_data_set folder."


def load_feeds(
    source: FeedSource, ports: Sequence[Port], caches: Collection[str] = ()
) -> dict[str, Any]:
    """Return feeds with the names, types and shapes that `ports` declare.

    The inputs named in `caches` may be left out, all together.
    """
    if isinstance(source, Mapping):
        feeds, origin = source, "the inputs"
    elif isinstance(source, str | os.PathLike):
        feeds, origin = _read(Path(source), ports, caches), repr(os.fspath(source))
    else:
        raise InputTypeError(f"inputs are a dict of arrays or a path, not {type(source).__name__}.")
    if not any(name in feeds for name in caches):
        ports = [port for port in ports if port.name not in caches]
    check_names(feeds, ports, origin)
    return {p.name: _conform(feeds[p.name], p, origin) for p in ports if p.name in feeds}


def check_names(names: Collection[str], ports: Sequence[Port], origin: str = "the feeds") -> None:
    """Raise InputError if a name is not an input, or if a required input is not named."""
    known = {port.name for port in ports}
    for name in names:
        if name not in known:
            raise InputError(
                f"{name!r} in {origin} is not an input of the model."
                + (suggest(str(name), known) or f" Name each array after one of {_listed(ports)}.")
            )
    if missing := [port for port in ports if not port.optional and port.name not in names]:
        raise InputError(f"the model needs {_listed(missing)}, missing from {origin}. Add it.")


def _listed(ports: Sequence[Port]) -> str:
    return first_few([repr(port.name) for port in ports], 4)


def _read(path: Path, ports: Sequence[Port], caches: Collection[str]) -> Feeds:
    """Read feeds from an .npz, an .npy or a test_data_set folder.

    A single unnamed array is taken for the one required input that is not among the `caches`.
    """
    required = [port for port in ports if not port.optional]
    try:
        if path.is_dir():
            return _read_test_data(path, required, ports)
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            feeds = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}. {_FORMATS}") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, InputError):
            raise
        if "Object arrays" in str(error):
            raise InputError(
                f"{str(path)!r} holds pickled objects, which are never loaded. "
                "Save strings as a unicode array: np.array(words, dtype=str)."
            ) from error
        raise InputError(f"{str(path)!r} is not a readable numpy file. {_FORMATS}") from error
    if list(feeds) != ["arr_0"] or any(port.name == "arr_0" for port in ports):
        return feeds
    required = [port for port in required if port.name not in caches]
    if len(required) != 1:
        raise InputError(
            f"{str(path)!r} holds one unnamed array, but the model needs {_listed(required)}. "
            "Save them by name with np.savez."
        )
    return {required[0].name: feeds["arr_0"]}


def _read_test_data(folder: Path, required: Sequence[Port], ports: Sequence[Port]) -> Feeds:
    """Read a folder's `input_N.pb` files, and match them to inputs by name or else by number."""
    import onnx  # slow to import, and needed only for this format
    from google.protobuf.message import DecodeError

    matches = (re.fullmatch(r"input_(\d+)\.pb", path.name) for path in folder.iterdir())
    numbered = sorted((int(match[1]), folder / match[0]) for match in matches if match)
    if not numbered or numbered[-1][0] >= len(ports):
        found = "more inputs than the model has" if numbered else "no input_0.pb"
        raise InputError(f"{str(folder)!r} holds {found}. {_FORMATS}")
    by_name = {port.name: port for port in ports}
    in_order = [*required, *(port for port in ports if port.optional)]
    if any(port.type.startswith("optional") for port in ports):
        in_order = list(ports)
    readers: dict[str, Any] = {
        "tensor": (onnx.TensorProto, onnx.numpy_helper.to_array),
        "seq": (onnx.SequenceProto, onnx.numpy_helper.to_list),
        "map": (onnx.MapProto, onnx.numpy_helper.to_dict),
        "optional": (onnx.OptionalProto, onnx.numpy_helper.to_optional),
    }
    feeds = {}
    for number, path in numbered:
        message, convert = readers[in_order[number].type.partition("(")[0]]
        try:
            proto = message.FromString(path.read_bytes())
            if getattr(proto, "external_data", None):
                raise TypeError("external data")
            feeds[by_name.get(proto.name, in_order[number]).name] = convert(proto)
        except (DecodeError, TypeError, KeyError, ValueError) as error:
            raise InputError(f"{str(path)!r} is not a whole ONNX value. {_FORMATS}") from error
    return feeds


def _conform(value: Any, port: Port, origin: str) -> Any:
    """Return a tensor's feed in its port's type. Raise InputError if its values or shape misfit."""
    element = element_of(port.type)
    if element is None:
        return value
    array = _converted(np.asarray(value), element)
    if array is None:
        raise InputError(
            f"{port.name!r} in {origin} holds {np.asarray(value).dtype} values that do not fit "
            f"{port.type}. Save it with that type."
        )
    declared = port.shape
    if declared is not None and (
        len(declared) != array.ndim
        or any(isinstance(d, int) and d != n for d, n in zip(declared, array.shape, strict=True))
    ):
        wanted = ", ".join("?" if dim is None else str(dim) for dim in declared)
        raise InputError(
            f"{port.name!r} in {origin} has shape {list(array.shape)}, but the model declares "
            f"[{wanted}]. Reshape it."
        )
    return array


def _converted(array: NDArray[Any], element: str) -> NDArray[Any] | None:
    """Convert an array to an element type, or return None if that would change its values.

    Rounding to a float type is allowed, but overflow is not.
    """
    wanted = numpy_type(element)
    if (element == "string") != (array.dtype.kind in "USO"):
        return None
    if element == "string":
        text = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
        return text.astype(object)
    if not is_native(element) and array.dtype == f"V{wanted.itemsize}":  # as an .npz holds it
        return array.view(wanted)
    if array.dtype.names or (array.dtype.kind in "cmMV" and array.dtype.kind != wanted.kind):
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(wanted, order="C", copy=False)
    if "float" in element or element == "double":
        kept = np.array_equal(np.isfinite(converted), np.isfinite(array))
    else:
        kept = np.array_equal(converted, array)
    return converted if kept else None
