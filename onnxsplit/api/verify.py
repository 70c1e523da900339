"""`verify_folder`."""

from collections.abc import Mapping

from ..arguments import option
from ..folder.manifest import FolderPath, open_folder, source_of
from ..graph.flow import Flow
from ..model.read import ModelSource, read_model
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..parts.describe import request_of
from ..probe.workload import Providers, Workload
from ..rewrite.apply import apply_rewrites
from ..rewrite.request import Indivisible
from ..verify.checker import verify_parts
from ..verify.verdict import CONTENTS, Check, Verification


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
    """
    folder, manifest = open_folder(folder)
    workload = Workload.of(manifest.inputs, inputs, dims, providers, custom_ops)
    model = source_of(folder, manifest) if model is None else model
    if model is None:
        where = f"is no longer at {manifest.source!r}" if manifest.source else "was never a file"
        reason = f"the model {where}. Pass {option('model')}."
        return Verification((Check(CONTENTS, "not run", reason),))
    flow = Flow(read_model(model))
    requests = [request_of(entry) for entry in manifest.rewrites]
    try:
        expected, rewrites = apply_rewrites(flow.model, requests)
    except (LookupError, ValueError, Indivisible):
        fault = f"the manifest's rewrites do not apply to {flow.model.name!r}"
        return Verification((Check(CONTENTS, "failed", fault),))
    return verify_parts(folder, manifest, flow, expected, rewrites, workload)
