"""Replacing a call of a local function with the function's body."""

from collections.abc import Mapping

from onnx import AttributeProto, FunctionProto, NodeProto

from ..cuts.analysis import Analysis
from ..graph.flow import Flow
from ..model.lists import loaded
from ..model.model import Item, called_id, copy_of, function_id, standard
from ..model.store import Store
from ..model.walk import all_nodes, rename
from .editor import Editor
from .request import Applied, Indivisible, Rewrite
from .rewriter import Divider, Workspace, target_of


class Inline(Divider):
    """Opens a call of a local function."""

    kind = "inline"
    opens_wrappers = True

    def handles(self, flow: Flow, step: int) -> bool:
        return called_id(flow.nodes[step]) in flow.functions.items

    def finest(self, analysis: Analysis, step: int, pieces: int) -> Rewrite:
        _callee(Editor(analysis.model), analysis.flow.nodes[step])
        return Rewrite(self.kind, target_of(analysis.flow, step))

    def apply(self, workspace: Workspace, request: Rewrite) -> Applied:
        editor, target = workspace.editor(), request.target
        item = editor.producers[target]
        summary = f"inlined the call of {item.proto.op_type!r} at {target!r}"
        return Applied(request, summary, tuple(_inline(editor, item, target)))


def _callee(editor: Editor, call: NodeProto) -> FunctionProto:
    functions = (item.proto for item in editor.model.functions)
    function = next((f for f in functions if function_id(f) == called_id(call)), None)
    if function is None:
        raise Indivisible("it is no local function")
    for opset in function.opset_import:
        if editor.opset(standard(opset.domain)) not in (0, opset.version):
            raise Indivisible("its function uses other opsets than the model")
    return function


def _inline(editor: Editor, item: Item[NodeProto], target: str) -> list[str]:
    """Inline one level, and return a value that each new node defines."""
    call = item.proto
    function = _callee(editor, call)
    body = [copy_of(node) for node in function.node]
    given = {
        attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)
    }
    local = {name for node in body for name in node.output if name}
    names = {name: editor.fresh(f"{target}/{name}") for name in sorted(local)}
    names |= dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    links, returned = [], set(function.input)
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in returned:  # an input passed through, or one value returned twice
            links.append(editor.node("Identity", [names[formal]], actual))
        elif actual:
            names[formal] = actual
            returned.add(formal)
    for node in body:
        rename(node, names, lambda name: editor.fresh(f"{target}/{name}"))
        node.name = editor.fresh(f"{target}/{node.name or node.op_type}/call")
    for node in list(all_nodes(body)):
        _bind_attributes(node, given, editor.store)
    for opset in function.opset_import:
        editor.import_opset(opset)
    editor.replace(item, body + links)
    return [name for node in body + links for name in node.output if name]


def _bind_attributes(node: NodeProto, given: Mapping[str, AttributeProto], store: Store) -> None:
    for index, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(loaded(given[attribute.ref_attr_name], store))
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]
