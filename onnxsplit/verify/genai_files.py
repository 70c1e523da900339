"""Checking the files that a split generates for onnxruntime-genai, beside the parts."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import RunError, VerificationError
from ..folder.manifest import Manifest
from ..model.folder import GENAI_CONFIG, POSITIONS_STAGE
from ..ort.devices import CPU
from ..ort.ports import element_of, numpy_type
from ..ort.sessions import Settings
from ..ort.stage import Stage


def check_genai_files(folder: Path, manifest: Manifest) -> None:
    """Raise VerificationError unless genai's config chains the parts, after any positions' model.

    The rest of the config is the user's to tune. A file that is missing is reported elsewhere.
    """
    if GENAI_CONFIG not in manifest.extra_files or not (folder / GENAI_CONFIG).is_file():
        return
    try:
        (pipeline,) = json.loads((folder / GENAI_CONFIG).read_bytes())["model"]["decoder"][
            "pipeline"
        ]
        stages = [(s["filename"], s["inputs"], s["outputs"]) for s in pipeline.values()]
        if POSITIONS_STAGE in manifest.extra_files:
            name, (plain,), (repeated,) = stages.pop(0)
            if name != POSITIONS_STAGE:
                raise ValueError
            _check_positions(folder, manifest, plain, repeated)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        stages = []
    parts = [
        (part.files[0], [port.name for port in part.inputs], [port.name for port in part.outputs])
        for part in manifest.parts
    ]
    if stages != parts:
        raise VerificationError(f"the pipeline in {GENAI_CONFIG!r} does not chain these parts")


def _check_positions(folder: Path, manifest: Manifest, plain: str, repeated: Any) -> None:
    """Raise VerificationError unless the positions' model repeats its input along a first axis."""
    port = {port.name: port for port in manifest.inputs}[repeated]
    count = next((size for size in (port.shape or ())[:1] if isinstance(size, int)), 3)
    positions = np.arange(10, dtype=numpy_type(element_of(port.type) or "")).reshape(2, 5)
    try:
        path, settings = folder / POSITIONS_STAGE, Settings(exact=True, threads=1)
        with closing(Stage(path, repr(POSITIONS_STAGE), CPU, settings)) as stage:
            made = stage.run_to_host({plain: positions}).get(repeated, ())
    except RunError as error:
        raise VerificationError(str(error)) from error
    if not np.array_equal(made, [positions] * count):
        raise VerificationError(f"{POSITIONS_STAGE!r} does not repeat each token's position")
