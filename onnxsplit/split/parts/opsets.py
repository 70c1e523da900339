"""Bringing parts that were converted separately to one version of each operator set."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NoReturn

from onnx import (
    FunctionProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
    defs,
    helper,
    inliner,
    version_converter,
)

from ...errors import InputError
from ...model.files.model import (
    Item,
    Model,
    all_nodes,
    called_id,
    copy_of,
    defined_names,
    every_node,
    names_read,
    rename,
    standard,
)
from ...model.files.read import make_item
from ...model.files.write import to_proto
from ...model.graph.arithmetic import opsets_of
from ...model.graph.flow import Flow
from ...model.graph.inference import Inference, ort_types
from ...model.graph.types import infer_types
from ...model.graph.value_type import ValueType
from ..rewrite.editor import Editor


def common_opsets(parts: Sequence[Model]) -> dict[str, int]:
    """Return, for each domain, the highest version in which some part uses it."""
    versions: dict[str, int] = {}
    for part in parts:
        used = {"", *(standard(node.domain) for node in every_node(part))}
        holders: list[Any] = [part.header, *(item.proto for item in part.functions)]
        for holder in holders:
            for domain, version in opsets_of(holder.opset_import).items():
                if domain in used:
                    versions[domain] = max(version, versions.get(domain, 0))
    return versions


class Upgrade:
    """One part at later opsets. Only the nodes whose operators have changed are touched."""

    def __init__(self, part: Model, opsets: Mapping[str, int]) -> None:
        self._part, self._flow, self._wanted = part, Flow(part), opsets
        self._own = opsets_of(part.header.opset_import)
        editor = Editor(part)
        outdated = [item for item in part.nodes if self._is_outdated(item.proto)]
        for item in outdated:
            editor.replace(item, self._converted(item, editor))
        self.converts_nodes = bool(outdated)
        model = editor.finish() if outdated else part
        called = {f for item in model.nodes for f in self._flow.functions.called_by(item.proto)}
        functions = [item for name, item in self._flow.functions.items.items() if name in called]
        self.model = replace(model, functions=[self._relabelled(item) for item in functions])

    def _is_outdated(self, node: NodeProto) -> bool:
        """Tell whether the operator of a node, or of any that it holds or calls, has changed."""
        functions = self._flow.functions
        bodies = [functions.items[name].proto for name in functions.called_by(node)]
        return self._any_changed([node], self._own) or any(
            self._any_changed(body.node, self._own | opsets_of(body.opset_import))
            for body in bodies
        )

    def _any_changed(self, nodes: Iterable[NodeProto], opsets: Mapping[str, int]) -> bool:
        """Tell whether any of the nodes' operators changes between `opsets` and the wanted ones.

        Raise InputError if one outside the standard domain may have, since onnx cannot convert it.
        """
        for node in all_nodes(nodes):
            domain = standard(node.domain)
            old, new = opsets.get(domain), self._wanted.get(domain)
            if old is None or new in (None, old) or called_id(node) in self._flow.functions.items:
                continue
            since = [_since_version(domain, node.op_type, each) for each in (old, new)]
            if domain and (since[0] != since[1] or since[0] is None):
                self._refuse(node, "onnx converts only its own operators")
            if since[0] != since[1] and node.op_type != "Constant":  # Constant only gains types
                return True
        return False

    def _converted(self, item: Item[NodeProto], editor: Editor) -> list[NodeProto]:
        """Convert a node in a model of its own, which holds none of the part's weights."""
        node, functions = item.proto, self._flow.functions
        header = ModelProto(ir_version=max(self._part.header.ir_version, 4))
        header.opset_import.extend(self._part.header.opset_import)
        header.graph.input.extend(map(self._declared, names_read(node)))
        header.graph.output.extend(map(self._declared, filter(None, node.output)))
        called = [functions.items[name] for name in functions.called_by(node)]
        alone = to_proto(
            replace(self._part, header=header, nodes=[item], weights=[], functions=called)
        )
        try:
            alone = inliner.inline_local_functions(alone) if called else alone
            graph = version_converter.convert_version(alone, self._wanted[""]).graph
        except (RuntimeError, ValueError, version_converter.ConvertError) as error:
            self._refuse(node, " ".join(str(error).split())[-200:].rstrip("."))
        added = defined_names(graph) - {*names_read(node), *node.output}
        names = {name: editor.fresh(f"{node.output[0]}/{name}") for name in sorted(added)}
        constants = [helper.make_node("Constant", [], [w.name], value=w) for w in graph.initializer]
        for each in (*constants, *graph.node):
            rename(each, names, editor.fresh)
        return [*constants, *graph.node]

    def _relabelled(self, item: Item[FunctionProto]) -> Item[FunctionProto]:
        """Return a function that declares the wanted opsets, with its nodes unchanged."""
        function = copy_of(item.proto)
        for opset in function.opset_import:
            opset.version = self._wanted.get(standard(opset.domain), opset.version)
        return make_item(function, self._part.store)

    def _declared(self, name: str) -> ValueInfoProto:
        return self._types[name].declare(name) if name in self._types else ValueInfoProto(name=name)

    @cached_property
    def _types(self) -> dict[str, ValueType]:
        return infer_types(self._flow, Inference(self._part, partial(ort_types, ()))).types

    def _refuse(self, node: NodeProto, cause: str) -> NoReturn:
        domain = standard(node.domain)
        raise InputError(
            f"the {node.op_type} in {self._part.name!r} cannot be brought to version "
            f"{self._wanted.get(domain)} of {domain or 'ai.onnx'!r}, which another part has: "
            f"{cause}. Convert all parts to one version."
        )


@cache
def _since_version(domain: str, op_type: str, opset: int) -> int | None:
    """Return the version of an operator that an opset has, or None if onnx knows of none."""
    try:
        return defs.get_schema(op_type, opset, domain).since_version
    except defs.SchemaError:
        return None
