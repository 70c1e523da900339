"""Replacing a call of a local function with the function's body."""

from onnx import FunctionProto, NodeProto

from ...model.files.model import Item, bind_attributes, called_id, copy_of, rename, standard
from ...model.graph.flow import Flow
from ..cuts.analysis import Analysis
from .editor import Editor
from .rewriter import Applied, Divider, Indivisible, Rewrite, Workspace, target_of


class Inline(Divider):
    """The rewrite that opens a call of a local function."""

    kind = "inline"
    opens_wrappers = True

    def handles(self, flow: Flow, task: int) -> bool:
        return called_id(flow.nodes[task]) in flow.functions.items

    def finest(self, analysis: Analysis, editor: Editor, task: int, pieces: int) -> Rewrite:
        _callee(editor, analysis.flow.nodes[task])
        return Rewrite(self.kind, target_of(analysis.flow, task))

    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        editor, target = workspace.editor(), rewrite.target
        item = editor.producers[target]
        summary = f"inlined the call of {item.proto.op_type!r} at {target!r}"
        return Applied(rewrite, summary, tuple(_inline(editor, item, target)))


def _callee(editor: Editor, call: NodeProto) -> FunctionProto:
    """Return the function that a node calls, or raise Indivisible if its opsets conflict."""
    function = editor.functions[called_id(call)]
    for opset in function.opset_import:
        if editor.opset(standard(opset.domain)) not in (0, opset.version):
            raise Indivisible("its function uses other opsets than the model")
    return function


def _inline(editor: Editor, item: Item[NodeProto], target: str) -> list[str]:
    """Inline one level of a call, and return the values that the new nodes define."""
    call = item.proto
    function = _callee(editor, call)
    body = [copy_of(node) for node in function.node]
    local = {name for node in body for name in node.output if name}
    names = {name: editor.fresh(f"{target}/{name}") for name in sorted(local)}
    names |= dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    identities, returned = [], set(function.input)
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in returned:  # an input passed through, or one value returned twice
            identities.append(editor.node("Identity", [names[formal]], actual))
        elif actual:
            names[formal] = actual
            returned.add(formal)
    for node in body:
        rename(node, names, lambda name: editor.fresh(f"{target}/{name}"))
        node.name = editor.fresh(f"{target}/{node.name or node.op_type}/call")
    bind_attributes(body, call, function, editor.store)
    for opset in function.opset_import:
        editor.import_opset(opset)
    editor.replace(item, body + identities)
    return [name for node in body + identities for name in node.output if name]
