"""`verify_folder`."""

from collections.abc import Mapping

from ..folder.manifest import FolderPath, open_folder, source_of
from ..graph.flow import Flow
from ..model.read import ModelSource, read_model
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..probe.workload import Providers, Workload
from ..verify.checker import verify_stored
from ..verify.verdict import Verification


def verify_folder(
    folder: FolderPath,
    model: ModelSource | None = None,
    *,
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    providers: Providers | None = None,
    custom_ops: Libraries | None = None,
) -> Verification:
    """Compare a parts folder with `model`, which defaults to the file that was split.

    The parts' nodes and weights are compared with the model's bytes. Then both are run, on
    `inputs` or on generated samples, on the CPU and on CUDA unless `providers` names others.
    Without the model, the files are still compared with their checksums.
    """
    folder, manifest = open_folder(folder)
    workload = Workload.of(manifest.inputs, inputs, dims, providers, custom_ops)
    model = source_of(folder, manifest) if model is None else model
    source = None if model is None else Flow(read_model(model))
    return verify_stored(folder, manifest, source, workload)
