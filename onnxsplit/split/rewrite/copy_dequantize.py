"""Giving each reader of a dequantised activation a DequantizeLinear of its own.

Each can then stay with its reader, while the quantised tensor crosses a cut.
"""

from ...model.files.model import copy_of, rename
from ...model.graph.flow import Flow
from ...units import plural
from .rewriter import Applied, Rewrite, Rewriter, Workspace


class CopyDequantize(Rewriter):
    """The rewrite that copies each DequantizeLinear which several tasks read."""

    kind = "copy_dequantize"

    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        flow, editor = Flow(workspace.model()), workspace.editor()
        shared = shared_dequantizers(flow)
        for reader in flow.tasks:
            node, copies = copy_of(flow.nodes[reader]), []
            for name in flow.reads[reader]:
                if name in shared and reader != flow.readers[name][0]:
                    copies.append(copy := copy_of(flow.nodes[flow.producer[name]]))
                    copy.output[0] = editor.fresh(f"{name}/copy")
                    copy.name = editor.fresh(f"{copy.output[0]}/{copy.op_type}")
                    rename(node, {name: copy.output[0]})
            if copies:
                editor.replace(flow.model.nodes[reader], [*copies, node])
        return Applied(rewrite, f"copied {plural(len(shared), 'DequantizeLinear')} for each reader")


def shared_dequantizers(flow: Flow) -> set[str]:
    """Return the outputs of the DequantizeLinear tasks that have more than one reader."""
    tasks = (task for task in flow.tasks if flow.ops[task] == "DequantizeLinear")
    return {name for task in tasks for name in flow.writes[task] if flow.readers.get(name, ())[1:]}
