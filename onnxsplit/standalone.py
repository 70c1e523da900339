"""Run exported parts with only onnxruntime and numpy: run.py INPUTS.npz OUTPUTS.npz

Beside the gpu-N or board-N folders, this runs the whole model. Inside one, it runs that folder's
parts, and its output holds what the later folders need. One part is loaded at a time. For many
samples, give two folders instead of two files. Caches and states that are left out start empty.
A bfloat16 or float8 tensor is an array of raw bytes, of dtype V2 or V1.
"""

# Exports hold a copy of this file, so it imports nothing of onnxsplit. What both need is here.

import argparse
import copy
import ctypes
import json
import os
import pickle
import pkgutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np

Json = dict[str, Any]
Values = dict[str, Any]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MOVE_DATA = {
    *("Cast", "Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather"),
    *("Identity", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Unsqueeze"),
}
"""Operators that compute nothing. A device may leave a part that has only these to the CPU."""
NO_EFFICIENT_ATTENTION = "ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION"
_first_gpu: dict[str, int] = {}
MARK = "written by onnxsplit"
"""What a file of ours says of itself, so that no other file is ever replaced unasked."""
FROM_THE_PART = ""
"""In place of an input's name: a constant or a node of the part itself."""
RAW_TYPES = {
    "tensor(bfloat16)": (16, "V2"),
    "tensor(float8e4m3fn)": (17, "V1"),
    "tensor(float8e4m3fnuz)": (18, "V1"),
    "tensor(float8e5m2)": (19, "V1"),
    "tensor(float8e5m2fnuz)": (20, "V1"),
    "tensor(float8e8m0)": (24, "V1"),
}
"""The types that numpy lacks, with ONNX's number for each, and the raw bytes that stand for it."""
_NUMBERS = {
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{name: name for name in ("bool", "float16")},
    "float": "float32",
    "double": "float64",
}
_MAGNITUDE, _INFINITY = 0x7FFF, 0x7C00  # the bits of a float16
_WIRING_KEYS = {
    *("parts", "model_inputs", "model_outputs", "caches", "batch_axes", "checksums", "stages"),
}
_STAGE_KEYS = {
    *("part", "file", "provider", "provider_options", "lean", "prepack", "cuda_kernels", "halves"),
    *("inputs", "outputs", "read_later"),
}


class Halves(NamedTuple):
    """The float16 tensors at a part's cuts, where the CPU may overflow though the model does not.

    Between two nodes, the CPU keeps such a tensor in float32.
    """

    part: int
    received: dict[str, int]
    """Each tensor, with the part that gives it."""
    sent: dict[str, list[str]]
    """Each tensor, with the inputs that may put a mask's infinities in it, or `FROM_THE_PART`."""

    def check(
        self, inputs: Mapping[str, Any], outputs: Values, fetch: Callable[[Any], Any]
    ) -> None:
        """Raise OverflowError if a run of the part on the CPU shows that a cut has overflowed.

        An infinity that no mask accounts for is an overflow. So is any other, if the part that
        receives it makes NaN of it, unless the tensor is just a mask or has a whole row masked.
        """
        for name, sources in self.sent.items():
            if FROM_THE_PART not in sources and _has_infinity(fetch(outputs[name])):
                fed = (fetch(inputs.get(source)) for source in sources)
                if not any(map(may_give_infinity, fed)):
                    raise _overflow(name, self.part)
        for name, sender in self.received.items():
            value = fetch(inputs[name])
            if _has_infinity(value) and not _is_masked(value) and _has_nan(outputs, fetch):
                raise _overflow(name, sender)


def may_give_infinity(value: Any) -> bool:
    """Tell whether an array holds an infinity, or a fill so large that any sum may become one."""
    is_float = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"
    return bool(is_float and (abs(value) > 6e4).any())


def _has_infinity(halves: Any) -> bool:
    """Tell whether a float16 array holds an infinity. Its bits are far quicker to search."""
    return bool((halves.view(np.uint16) & _MAGNITUDE == _INFINITY).any())


def _is_masked(halves: Any) -> bool:
    """Tell whether an array looks like a mask, or like scores of which a whole row is masked."""
    magnitudes = np.atleast_1d(halves.view(np.uint16)) & _MAGNITUDE
    hidden = magnitudes >= np.float16(1e4).view(np.uint16)
    return bool((hidden | (magnitudes == 0)).all() or hidden.all(axis=-1).any())


def _has_nan(values: Mapping[str, Any], fetch: Callable[[Any], Any]) -> bool:
    arrays = (each for each in map(fetch, values.values()) if isinstance(each, np.ndarray))
    return any(each.dtype.kind == "f" and np.isnan(each).any() for each in arrays)


def _overflow(name: str, part: int) -> OverflowError:
    return OverflowError(
        f"{name!r} overflows at the cut {part}|{part + 1}, which stores it as float16, while the "
        "whole model would keep it in float32. Split the model again, with a cut elsewhere."
    )


class OnDisk:
    """A store of each sample's values in a private folder, since memory may not hold them all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}

    def __getitem__(self, sample: str) -> Values:
        with self._files[sample].open("rb") as file:
            return dict(pickle.load(file))

    def __setitem__(self, sample: str, values: Values) -> None:
        path = self._files.setdefault(sample, self._folder / str(len(self._files)))
        with path.open("wb") as file:
            pickle.dump(values, file, pickle.HIGHEST_PROTOCOL)


class Chain:
    """The parts in or below a folder, in running order."""

    def __init__(self, folder: Path, cpu: bool = False, device_id: int | None = None) -> None:
        is_a_shard = (folder / "stages.json").exists()
        below = [path for kind in ("gpu", "board") for path in folder.glob(f"{kind}-*/stages.json")]
        paths = [folder / "stages.json"] if is_a_shard else sorted(below)
        if not paths:
            raise ValueError(f"no stages.json is in or below {str(folder)!r}. Copy it again.")
        wirings = {path.parent: _read_wiring(path) for path in paths}
        stages = [(stage, home) for home, wiring in wirings.items() for stage in wiring["stages"]]
        stages.sort(key=lambda pair: pair[0]["part"])
        self.model = wirings[stages[0][1]]
        if not is_a_shard:
            _check_whole(folder, [stage["part"] for stage, _ in stages], self.model["parts"])
        self.files = {path.resolve() for path in (*paths, Path(__file__))}
        for stage, home in stages:
            _check_files(home, checksums := self.model["checksums"][stage["part"]])
            self.files.update((home / name).resolve() for name in checksums)
        self._stages, self._cpu, self._device_id = stages, cpu, device_id

    def run(self, feeds: Values) -> Values:
        """Run one sample, and return the model's outputs so far and what later parts read."""
        waiting = {"": self.start(feeds)}
        self.run_all([""], waiting)
        return waiting[""]

    def start(self, feeds: Values) -> Values:
        """Return the feeds, with empty caches if these parts begin the model and none is fed."""
        begins_the_model = self._stages[0][0]["part"] == 0
        return _empty_caches(self.model, feeds) | feeds if begins_the_model else dict(feeds)

    def run_all(self, samples: list[str], waiting: OnDisk | dict[str, Values]) -> None:
        """Load each part in turn, and take every sample through it."""
        for stage, home in self._stages:
            session = _open(home, stage, self._cpu, self._device_id)
            for sample in samples:
                try:
                    waiting[sample] = self._advance(stage, session, waiting[sample])
                except Exception as error:
                    where = f"on the sample {sample!r}, " if len(samples) > 1 else ""
                    raise RuntimeError(f"{where}{error}") from error
            del session

    def _advance(self, stage: Json, session: Any, values: Values) -> Values:
        """Run one part, and return the values that are model outputs or that later parts read."""
        inputs = _inputs(stage, values)
        outputs = _run(session, inputs)
        if self._cpu or stage["provider"] == CPU:
            Halves(**stage["halves"]).check(inputs, outputs, fetch=lambda value: value)
        values = values | outputs
        kept = [*self.model["model_outputs"], *stage["read_later"]]
        return {name: values[name] for name in kept if name in values}


def _run(session: Any, inputs: Values) -> Values:
    """Run a part, and return copies of its outputs, which would keep the session's arena alive."""
    types = {
        port.name: port.type.lower() for port in (*session.get_inputs(), *session.get_outputs())
    }
    names = [port.name for port in session.get_outputs()]
    feeds = {name: _typed(name, value, types.get(name, "")) for name, value in inputs.items()}
    if RAW_TYPES.keys().isdisjoint(types[name] for name in names):
        return dict(zip(names, copy.deepcopy(session.run(names, feeds)), strict=True))
    wrap = import_module("onnxruntime").OrtValue.ortvalue_from_numpy
    given = {
        name: wrap(np.require(x, None, "C")) if isinstance(x, np.ndarray) else x
        for name, x in feeds.items()
    }
    made = zip(names, session.run_with_ort_values(names, given), strict=True)
    return {name: _as_array(value, types[name]) for name, value in made}


def _typed(name: str, value: Any, type_text: str) -> Any:
    """Return a feed in its input's type: as an OrtValue, if that is one which numpy lacks."""
    if type_text not in RAW_TYPES:
        return _converted(name, value, type_text)
    number, raw = RAW_TYPES[type_text]
    if value.dtype != raw and f"tensor({value.dtype.name.replace('_', '')})" != type_text:
        raise ValueError(f"{name!r} is a {type_text}. Save its raw bytes, as dtype {raw!r}.")
    make = import_module("onnxruntime").OrtValue.ortvalue_from_shape_and_type
    ctypes.memmove((tensor := make(value.shape, number)).data_ptr(), value.tobytes(), value.nbytes)
    return tensor


def _converted(name: str, value: Any, type_text: str) -> Any:
    """Convert an array of numbers. Raise ValueError if that would do more than round a float."""
    element = type_text.removeprefix("tensor(").removesuffix(")")
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if not is_numeric or not (wanted := _NUMBERS.get(element)) or value.dtype == wanted:
        return value
    with np.errstate(all="ignore"):
        made = value.astype(wanted)
    is_float = made.dtype.kind == "f"
    if not (np.isfinite(made) == np.isfinite(value) if is_float else made == value).all():
        raise ValueError(f"{name!r} holds {value.dtype} values that do not fit {type_text}.")
    return made


def _as_array(tensor: Any, type_text: str) -> Any:
    if type_text not in RAW_TYPES:
        return tensor.numpy().copy()
    dtype = np.dtype(RAW_TYPES[type_text][1])
    data = ctypes.string_at(tensor.data_ptr(), int(np.prod(tensor.shape())) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(tensor.shape())


def _read_wiring(path: Path) -> Json:
    """Read a stages.json. Raise ValueError, with the cause, if an edit has spoilt it."""
    try:
        wiring = json.loads(path.read_bytes())
        _check_keys(wiring, _WIRING_KEYS)
        for stage in wiring["stages"]:
            _check_keys(stage, _STAGE_KEYS)
            _check_keys(stage["halves"], {*Halves._fields})
            for port in (*stage["inputs"], *stage["outputs"]):
                _check_keys(port, {"name", "optional"}, or_more=True)
            if not (isinstance(stage["provider"], str) and type(stage["provider_options"]) is dict):
                raise ValueError("'provider' must be text, and 'provider_options' an object")
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{str(path)!r} is damaged: {error}. Mend it, or copy it again."
        ) from error
    return dict(wiring)


def _check_keys(entry: Any, keys: set[str], or_more: bool = False) -> None:
    if not isinstance(entry, dict):
        raise ValueError(f"{json.dumps(entry)[:40]} should be an object with {min(keys)!r}")
    if missing := keys - entry.keys():
        raise ValueError(f"the key {min(missing)!r} is missing or misspelt")
    if not or_more and (unknown := entry.keys() - keys):
        raise ValueError(f"the key {min(unknown)!r} is unknown")


def _check_whole(folder: Path, found: list[int], count: int) -> None:
    """Raise ValueError unless the parts `found` are exactly the model's `count` parts."""
    if missing := [f"part {index}" for index in range(count) if index not in found]:
        raise ValueError(f"{str(folder)!r} lacks {', '.join(missing)}. Copy every folder.")
    if len(found) > count:
        raise ValueError(f"{str(folder)!r} has folders of another export. Remove those.")


def _check_files(home: Path, checksums: dict[str, str]) -> None:
    """Raise ValueError if a file does not match its checksum."""
    for name, recorded in checksums.items():
        checksum = 0
        with (home / name).open("rb") as file:
            while chunk := file.read(1 << 20):
                checksum = zlib.crc32(chunk, checksum)
        if f"crc32:{checksum:08x}" != recorded:
            raise ValueError(
                f"{str(home / name)!r} does not match its checksum: it is damaged, or of another "
                "export. Copy it again."
            )


def _empty_caches(model: Json, feeds: Values) -> Values:
    """Return empty caches and states for the feeds' batch, unless any of them is fed.

    If only some are fed, the others were probably forgotten. An unknown array raises ValueError,
    since it may be a cache with the wrong name.
    """
    caches = model["caches"]
    if not caches or any(cache["input"] in feeds for cache in caches):
        return {}
    if unknown := feeds.keys() - model["model_inputs"]:
        raise ValueError(f"{min(unknown)!r} is not an input of the model. Rename or remove it.")
    shapes = ((np.shape(feeds.get(name, ())), axis) for name, axis in model["batch_axes"].items())
    batch = max((shape[axis] for shape, axis in shapes if axis < len(shape)), default=1)
    return {
        cache["input"]: np.zeros(
            [batch if size is None else size for size in cache["empty_shape"]], cache["dtype"]
        )
        for cache in caches
    }


def _inputs(stage: Json, values: Values) -> Values:
    """Return the values that a part reads, or raise ValueError if a required one is missing."""
    for port in stage["inputs"]:
        if port["name"] not in values and not port["optional"]:
            remedy = "Add it to the inputs."
            if port["from_part"] is not None:
                remedy = f"Give the outputs of the folder that has part {stage['part'] - 1}."
            raise ValueError(f"part {stage['part']} needs {port['name']!r}. {remedy}")
    names = (port["name"] for port in stage["inputs"])
    return {name: values[name] for name in names if values.get(name) is not None}


def _open(home: Path, stage: Json, cpu: bool, device_id: int | None) -> Any:
    """Return a session of a part on its device, or raise RuntimeError rather than use another."""
    import onnxruntime

    path, options = str(home / stage["file"]), onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    provider = CPU if cpu else stage["provider"]
    if "prepacked_matmul" in stage["cuda_kernels"]:
        if provider != CUDA:
            raise RuntimeError(f"{stage['file']} has weights that only CUDA can read. Use a GPU.")
        without = "optimization.disable_specified_optimizers"
        options.add_session_config_entry(without, "MatMulNBitsFusion")  # it takes no fused bias
    if provider == CPU:
        if stage["lean"]:  # it was planned under a cap on memory
            level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.graph_optimization_level, options.enable_mem_pattern = level, False
        if not stage["prepack"]:
            options.add_session_config_entry("session.disable_prepacking", "1")
        return onnxruntime.InferenceSession(path, options, [CPU])
    settings = dict(stage["provider_options"])
    if device_id is not None:
        settings["device_id"] = device_id
    plugin = None if provider == CUDA else _plugin_device(provider)
    if not plugin and provider not in onnxruntime.get_available_providers():
        build = "onnxruntime-gpu in its place" if provider == CUDA else "its plugin or its build"
        raise RuntimeError(f"this onnxruntime has no {provider}. Install {build}, or pass --cpu.")
    if plugin:
        options.add_provider_for_devices([plugin], {k: str(v) for k, v in settings.items()})
    # Weights and memory patterns stay out of the arena, which grows by doubling.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    onnxruntime.set_default_logger_severity(3)  # it warns of a plugin that is not needed
    if provider == CUDA and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    try:
        with _kernels_for(int(settings.get("device_id", 0)), stage["cuda_kernels"]):
            session = onnxruntime.InferenceSession(
                path, options, None if plugin else [(provider, settings)], enable_fallback=0
            )
    except Exception as error:
        place, remedy = provider, "Check its options in stages.json"
        if provider == CUDA:
            place = f"GPU {settings.get('device_id', 0)}"
            remedy = "Name another GPU with --device-id (0, in a container that sees one)"
        raise RuntimeError(
            f"cannot open {stage['file']} on {place}: {str(error).strip()}\n"
            f"{remedy}, or pass --cpu."
        ) from error
    if provider not in session.get_providers():  # onnxruntime falls back without raising
        raise RuntimeError(
            f"{provider} is installed, but did not start. Check the device's driver and libraries, "
            "or pass --cpu."
        )
    placed: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
    operators = {node.op_type for each in placed for node in each.get_nodes()}
    if all(each.ep_name == CPU for each in placed) and operators - MOVE_DATA:
        raise RuntimeError(
            f"{provider} takes no node of {stage['file']}, so the CPU would run all of it. "
            "Name the CPU in stages.json, or pass --cpu."
        )
    return session


@cache
def _plugin_device(provider: str) -> Any:
    """Register the installed plugin that has a provider, and return its best device, or None."""
    import onnxruntime

    for module in pkgutil.iter_modules():
        if module.name.startswith(("onnxruntime_ep_", "onnxruntime_qnn")):
            plugin = import_module(module.name)
            if provider in plugin.get_ep_names():
                onnxruntime.register_execution_provider_library(provider, plugin.get_library_path())
                devices = [
                    each for each in onnxruntime.get_ep_devices() if each.ep_name == provider
                ]
                return min(devices, key=lambda each: each.device.type.name == "CPU", default=None)
    return None


@contextmanager
def _kernels_for(gpu: int, kernels: list[str]) -> Iterator[None]:
    """Turn off memory-efficient attention while a session opens, if another GPU has taken it.

    On wide heads, it asks for its shared memory once in a process, and gets that for one GPU.
    """
    kernel = "efficient_attention"
    is_taken = kernel in kernels and _first_gpu.setdefault(kernel, gpu) != gpu
    if turn_off := is_taken and NO_EFFICIENT_ATTENTION not in os.environ:
        os.environ[NO_EFFICIENT_ATTENTION] = "1"
    try:
        yield
    finally:
        if turn_off:
            del os.environ[NO_EFFICIENT_ATTENTION]


def sample_files(folder: Path) -> dict[str, Path]:
    """Return the .npz files in a folder, by the samples' names."""
    samples: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*.[nN][pP][zZ]")):  # macOS adds hidden twins
        if samples.setdefault(path.stem, path) != path:
            raise ValueError(f"{str(folder)!r} has two samples named {path.stem!r}. Rename one.")
    if not samples:
        raise ValueError(
            f"{str(folder)!r} holds no .npz samples. Save each one's inputs with np.savez."
        )
    return samples


def save(file: BinaryIO, values: Values, mark: str = MARK) -> None:
    """Write values as an .npz that needs no unpickling. One that is no tensor becomes JSON text."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = mark.encode()
        for name, value in values.items():
            if not isinstance(value, np.ndarray):
                value = np.array(json.dumps(value, default=np.ndarray.tolist))
            if value.dtype.isbuiltin == 2:  # ml_dtypes' own, which only its raw bytes can stand for
                value = value.view(f"V{value.dtype.itemsize}")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value.astype(str) if value.dtype == object else value)


def mark_of(path: Path) -> str:
    """Return the mark of an .npz that `save` wrote, and "" for any other file."""
    comment = ""
    if path.is_file():
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            comment = archive.comment.decode(errors="replace")
    return comment if comment.startswith(MARK) else ""


def _read_feeds(path: Path) -> Values:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{str(path)!r} is no .npz. Save the inputs by name, with np.savez.")
        file.seek(0)
        return dict(np.load(file))


def _check_replaceable(path: Path, read: set[Path], force: bool) -> None:
    """Raise ValueError if a file of outputs would replace one that is `read`, or someone else's."""
    if path.resolve() in read or (path.exists() and not path.is_file()):
        raise ValueError(f"writing {str(path)!r} would destroy it. Name another place.")
    if path.exists() and not (force or mark_of(path)):
        raise ValueError(
            f"{str(path)!r} exists, and is no earlier output. Pass --force to replace it."
        )


def _run_one(chain: Chain, inputs: Path, outputs: Path, force: bool) -> None:
    if not outputs.parent.is_dir():
        raise ValueError(f"the folder of {str(outputs)!r} does not exist. Name another file.")
    _check_replaceable(outputs, {inputs.resolve(), *chain.files}, force)
    _write_whole(outputs, chain.run(_read_feeds(inputs)))


def _run_many(chain: Chain, inputs: Path, outputs: Path, force: bool) -> None:
    """Run each sample in the folder `inputs`, and write its .npz in the folder `outputs`."""
    samples = sample_files(inputs)
    if outputs.exists() and (not outputs.is_dir() or outputs.samefile(inputs)):
        raise ValueError(f"{str(outputs)!r} cannot take the outputs. Name another folder.")
    read = {*(path.resolve() for path in samples.values()), *chain.files}
    for sample in samples:
        _check_replaceable(outputs / f"{sample}.npz", read, force)
    disk = next(place for place in (outputs, *outputs.parents) if place.is_dir())
    with tempfile.TemporaryDirectory(prefix=".run-", dir=disk) as scratch:
        waiting = OnDisk(Path(scratch))
        for sample, path in samples.items():
            waiting[sample] = chain.start(_read_feeds(path))
        chain.run_all(list(samples), waiting)
        outputs.mkdir(parents=True, exist_ok=True)
        for sample in samples:
            _write_whole(outputs / f"{sample}.npz", waiting[sample])


def _write_whole(path: Path, values: Values) -> None:
    """Save values under a temporary name first, so that the file appears whole or not at all."""
    new = path.with_name(f".{path.name[:50]}.{os.getpid()}")
    try:
        with new.open("wb") as file:
            save(file, values)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path, help="an .npz with one array per input, or a folder")
    parser.add_argument("outputs", type=Path, help="the .npz to write, or the folder")
    parser.add_argument(
        "--force", action="store_true", help="replace files that this did not write"
    )
    device = parser.add_mutually_exclusive_group()
    device.add_argument("--cpu", action="store_true", help="run on the CPU instead of the GPUs")
    device.add_argument("--device-id", metavar="N", type=int, help="run every part on this GPU")
    arguments = parser.parse_args()
    try:
        chain = Chain(Path(__file__).parent, arguments.cpu, arguments.device_id)
        run = _run_many if arguments.inputs.is_dir() else _run_one
        run(chain, arguments.inputs, Path(os.path.realpath(arguments.outputs)), arguments.force)
    except Exception as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
