"""`optimum_session`, and all that it needs to know of Optimum's private ways."""

from typing import Any

from onnx import parser

from ..errors import InputError
from ..folder.manifest import NAME, FolderPath, open_folder
from ..ort.devices import CPU, CPU_PROVIDER
from ..ort.sessions import InMemoryModel, Settings, open_session
from ..runtime.pipeline import Pipeline
from ..runtime.placement import Devices, Threads

_IDENTITY = '<ir_version: 8, opset_import: ["": 17]> g (float x) => (float y) { y = Identity(x) }'


def optimum_session(
    folder: FolderPath,
    devices: Devices | None = None,
    threads: Threads | None = None,
    **options: Any,
) -> Pipeline:
    """Open a `Pipeline`, with its arguments, that Optimum's `ORTModelFor...` take as a session.

    Optimum sees a CPU session, whatever the devices: it hands over and gets back numpy arrays.
    """
    return _OptimumSession(folder, devices, threads, **options)


class _OptimumSession(Pipeline):
    """A pipeline with what Optimum reads of an InferenceSession beyond its public methods."""

    def __init__(self, folder: FolderPath, *placement: Any, **options: Any) -> None:
        super().__init__(folder, *placement, **options)
        # Optimum looks for configs beside this. With a part's path, it would save that part alone.
        self._model_path = str(open_folder(folder)[0].absolute() / NAME)
        # It makes an IOBinding even if it will use none, and that takes only a real session.
        identity = InMemoryModel(parser.parse_model(_IDENTITY).SerializeToString(), None)
        self._sess = open_session(identity, CPU, Settings(threads=1))._sess

    def get_providers(self) -> list[str]:
        """Told of CUDA, Optimum would bind torch's tensors on one GPU."""
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(self, *arguments: object, **options: object) -> None:
        raise InputError("parts cannot be moved with `to`. Give `optimum_session` the `devices`.")
