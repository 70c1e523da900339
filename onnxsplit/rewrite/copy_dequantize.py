"""Giving each reader of a dequantised activation a DequantizeLinear of its own.

Each can then stay with its reader, while the quantised tensor crosses a cut.
"""

from ..graph.flow import Flow
from ..model.model import copy_of
from ..model.walk import rename
from ..units import plural
from .request import Applied, Rewrite
from .rewriter import Rewriter, Workspace


class CopyDequantize(Rewriter):
    """Copies each DequantizeLinear that several steps read."""

    kind = "copy_dequantize"

    def apply(self, workspace: Workspace, request: Rewrite) -> Applied:
        flow, editor = Flow(workspace.model()), workspace.editor()
        shared = shared_dequantizers(flow)
        for reader in flow.steps:
            node, copies = copy_of(flow.nodes[reader]), []
            for name in flow.reads[reader]:
                if name in shared and reader != flow.readers[name][0]:
                    copies.append(copy := copy_of(flow.nodes[flow.producer[name]]))
                    copy.output[0] = editor.fresh(f"{name}/copy")
                    copy.name = editor.fresh(f"{copy.output[0]}/{copy.op_type}")
                    rename(node, {name: copy.output[0]})
            if copies:
                editor.replace(flow.model.nodes[reader], [*copies, node])
        return Applied(request, f"copied {plural(len(shared), 'DequantizeLinear')} for each reader")


def shared_dequantizers(flow: Flow) -> set[str]:
    """Return their outputs."""
    steps = (step for step in flow.steps if flow.ops[step] == "DequantizeLinear")
    return {name for step in steps for name in flow.writes[step] if flow.readers.get(name, ())[1:]}
