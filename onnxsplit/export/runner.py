"""Run exported parts with only onnxruntime and numpy: run.py INPUTS.npz OUTPUTS.npz [--cpu]

Beside the gpu-N folders, this runs the whole model. Inside one, it runs that GPU's parts, and
its output holds all that the next folder needs.
"""

import argparse
import json
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime


class Chain:
    """The sessions of the parts in or below a folder, in running order."""

    def __init__(self, folder: Path, cpu: bool = False) -> None:
        paths = sorted([*folder.glob("stages.json"), *folder.glob("gpu-*/stages.json")])
        wirings = {path.parent: json.loads(path.read_bytes()) for path in paths}
        stages = [(stage, home) for home, wiring in wirings.items() for stage in wiring["stages"]]
        stages.sort(key=lambda pair: pair[0]["part"])
        self.sessions = [(stage, _open(home, stage, cpu)) for stage, home in stages]
        wiring = next(iter(wirings.values()))
        ends_here = stages[-1][0]["part"] == wiring["parts"] - 1
        self.outputs = wiring["model_outputs"] if ends_here else None

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        values = dict(feeds)
        for stage, session in self.sessions:
            names = [port["name"] for port in stage["outputs"]]
            given = (port["name"] for port in stage["inputs"])
            inputs = {name: values[name] for name in given if values.get(name) is not None}
            # Keep an input that passes through: the output may only borrow its memory.
            values |= dict(zip(names, session.run(names, inputs), strict=True)) | inputs
        return {name: values[name] for name in self.outputs or values if name in values}


def _open(home: Path, stage: dict[str, Any], cpu: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    provider = (
        ("CPUExecutionProvider", {}) if cpu else (stage["provider"], stage["provider_options"])
    )
    missing = f"{provider[0]} does not work here. Install onnxruntime-gpu, or pass --cpu."
    if provider[0] not in onnxruntime.get_available_providers():
        raise RuntimeError(missing)
    if not cpu:
        # Weights stay out of the arena, which grows by doubling.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        onnxruntime.set_default_logger_severity(3)  # it warns of a plugin that is not needed
    if not cpu and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(str(home / stage["file"]), options, [provider])
    session.disable_fallback()
    if provider[0] not in session.get_providers():  # onnxruntime falls back without a word
        raise RuntimeError(missing)
    return session


def save(file: BinaryIO, values: dict[str, Any]) -> None:
    """Write an .npz that needs no unpickling; what is no tensor is stored as JSON text."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in values.items():
            if not isinstance(value, np.ndarray):
                value = np.array(json.dumps(value, default=np.ndarray.tolist))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value.astype(str) if value.dtype == object else value)


def holds_arrays(path: Path) -> bool:
    """Only earlier outputs are written over: never a model, a part or a manifest."""
    if path.suffix.lower() == ".npz":
        return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _write_whole(path: Path, values: dict[str, Any]) -> None:
    new = path.with_name(f".{path.name[:50]}.{os.getpid()}")
    try:
        with new.open("wb") as file:
            save(file, values)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path, help="an .npz with one array per input")
    parser.add_argument("outputs", type=Path, help="the .npz to write")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU instead of the GPUs")
    arguments = parser.parse_args()
    try:
        outputs = Path(os.path.realpath(arguments.outputs))
        if outputs.exists() and not (outputs.is_file() and holds_arrays(outputs)):
            raise ValueError(f"writing {str(outputs)!r} would destroy it. Name another file.")
        chain = Chain(Path(__file__).parent, arguments.cpu)
        _write_whole(outputs, chain.run(dict(np.load(arguments.inputs))))
    except Exception as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
