"""`optimum_session`, and all that it needs to know of Optimum's private ways."""

import os
from functools import cached_property
from typing import Any

from onnx import parser

from ..errors import InputError
from ..folder.manifest import NAME, FolderPath
from ..ort.devices import CPU, CPU_PROVIDER, Devices
from ..ort.sessions import InMemoryModel, Settings, open_session
from ..run.placement import Threads
from .load import load
from .pipeline import Pipeline

_IDENTITY = '<ir_version: 8, opset_import: ["": 17]> g (float x) => (float y) { y = Identity(x) }'


def optimum_session(
    folder: FolderPath,
    devices: Devices | None = None,
    threads: Threads | None = None,
    **options: Any,
) -> Pipeline:
    """Open a `Pipeline` that Optimum's ``ORTModelFor...`` classes take as a session.

    Optimum sees a CPU session, whatever the devices: it hands over and gets back numpy arrays.

    Args:
        folder: A parts folder, or an ``.onnx`` file to open in place as `load` does.
        devices: Where the parts run, as for `Pipeline`.
        threads: The threads of all stages, or of each.
        **options: Any other argument of `Pipeline`, or of `load`.

    Returns:
        The open pipeline.

    Raises:
        InputError: The folder cannot be read, or an argument cannot be used.
        DeviceError: A device is not there.
        RunError: A part cannot be loaded.
    """
    is_a_model = str(folder).lower().endswith(".onnx") and not os.path.isdir(folder)
    pipe = (load if is_a_model else Pipeline)(folder, devices, threads, **options)
    pipe.__class__ = _OptimumSession  # which adds no state
    return pipe


class _OptimumSession(Pipeline):
    """A pipeline with what Optimum reads of an InferenceSession beyond its public methods."""

    @cached_property
    def _model_path(self) -> str:
        """Where Optimum looks for configs. Given a part's path, it would save that part alone."""
        return str(self._folder / NAME)

    @cached_property
    def _sess(self) -> Any:
        """A real session, of which Optimum makes an IOBinding even if it will use none."""
        identity = InMemoryModel(parser.parse_model(_IDENTITY).SerializeToString(), None)
        return open_session(identity, CPU, Settings(threads=1))._sess

    def get_providers(self) -> list[str]:
        """Name the CPU alone. Told of CUDA, Optimum would bind torch's tensors on one GPU."""
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(self, *arguments: object, **options: object) -> None:
        raise InputError("parts cannot be moved with `to`. Give `optimum_session` the `devices`.")
