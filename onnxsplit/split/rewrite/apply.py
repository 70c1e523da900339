"""The table of all kinds of rewrite, and applying a list of rewrites to a model."""

from collections.abc import Iterable, Mapping

from ...model.files.model import Model
from ...model.graph.flow import Flow
from ..cuts.analysis import Analysis
from .copy_dequantize import CopyDequantize
from .dedupe import Dedupe
from .fix_dims import FixDims
from .forest import SliceForest
from .inline import Inline
from .open_if import OpenIf
from .rewriter import Applied, Divider, DuplicateFinder, Rewrite, Rewriter, Workspace
from .slices import SliceOperator
from .strip import Strip

REWRITERS: Mapping[str, Rewriter] = {
    rewriter.kind: rewriter
    for rewriter in (
        FixDims(),
        Strip(),
        Dedupe(),
        CopyDequantize(),
        OpenIf(),
        Inline(),
        SliceForest(),
        SliceOperator(),  # last, since its `handles` accepts any node
    )
}
_DIVIDERS = [rewriter for rewriter in REWRITERS.values() if isinstance(rewriter, Divider)]


def apply_rewrites(
    analysis: Analysis, rewrites: Iterable[Rewrite], duplicates: DuplicateFinder
) -> tuple[Model, list[Applied]]:
    """Apply rewrites to the analysed model in order. Return the new model, and what each did."""
    workspace = Workspace(analysis, duplicates)
    applied = [REWRITERS[rewrite.kind].apply(workspace, rewrite) for rewrite in rewrites]
    return workspace.model(), applied


def divider_of(flow: Flow, task: int) -> Divider:
    """Return the divider for a task's kind of node. It may still find the node indivisible."""
    return next(divider for divider in _DIVIDERS if divider.handles(flow, task))
