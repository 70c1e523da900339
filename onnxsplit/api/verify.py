"""`verify_folder`: checking a parts folder against its model, at any time after the split."""

from collections.abc import Mapping

from ..folder.manifest import FolderPath, open_folder, source_of
from ..model.files.read import ModelSource, read_model
from ..model.graph.flow import Flow
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..progress import showing_progress
from ..split.probe.workload import Providers, Workload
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
    progress: bool = False,
) -> Verification:
    """Check that the parts in a folder equal their model.

    The parts' nodes and weights are compared with the model's bytes, and then both are run. If the
    model is not to be found, the files are still compared with their checksums.

    Args:
        folder: The parts folder.
        model: The whole model. The default is the file that was split.
        inputs: The first sample, as for `plan_split`. By default all samples are made up.
        dims: Instead of `inputs`, sizes for named dimensions.
        providers: Where to run. The default is the CPU, and CUDA if there is a GPU.
        custom_ops: The paths of libraries of custom operators.
        progress: Show each phase on stderr.

    Returns:
        The verdict. Parts that differ are reported there, and raise nothing.

    Raises:
        InputError: The folder or the model cannot be read, or the inputs do not fit the model.

    Example:
        >>> import onnxsplit
        >>> model = onnxsplit.demo_model()
        >>> _ = onnxsplit.split_to_folder(model, "parts", 2, verify=False)
        >>> onnxsplit.verify_folder("parts", model).passed
        True
    """
    with showing_progress(progress):
        folder, manifest = open_folder(folder)
        workload = Workload.of(manifest.inputs, inputs, dims, providers, custom_ops)
        model = source_of(folder, manifest) if model is None else model
        source = None if model is None else Flow(read_model(model))
        return verify_stored(folder, manifest, source, workload)
