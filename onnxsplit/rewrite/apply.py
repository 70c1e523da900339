"""The table of all kinds of rewrite, and applying a list of rewrites to a model."""

from collections.abc import Iterable, Mapping

from ..cuts.analysis import Analysis
from ..graph.flow import Flow
from ..model.model import Model
from .copy_dequantize import CopyDequantize
from .dedupe import Dedupe
from .duplicates import DuplicateFinder
from .fix_dims import FixDims
from .forest import SliceForest
from .inline import Inline
from .open_if import OpenIf
from .records import Applied, Rewrite
from .rewriter import Divider, Rewriter, Workspace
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
