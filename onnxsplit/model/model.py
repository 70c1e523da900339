"""A model in memory: all of its structure and none of its large payloads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from google.protobuf.message import Message
from onnx import FunctionProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from .folder import ModelFolder
from .payload import FileRange
from .store import Store

M = TypeVar("M", bound=Message, covariant=True)
Copied = TypeVar("Copied", bound=Message)
Weight = TensorProto | SparseTensorProto
FunctionId = tuple[str, str, str]


@dataclass(slots=True, eq=False)
class Item(Generic[M]):
    """A node, weight or function, parsed and encoded. Neither form is ever changed."""

    proto: M
    encoded: bytes
    size: int
    """The bytes that it takes with its payloads."""


@dataclass(frozen=True, eq=False)
class Model:
    """An ONNX model whose large payloads wait in a store."""

    header: ModelProto
    """Everything but the graph's nodes and weights, and the functions."""
    nodes: Sequence[Item[NodeProto]]
    weights: Sequence[Item[Weight]]
    functions: Sequence[Item[FunctionProto]]
    store: Store
    path: Path | None = None
    data_files: tuple[Path, ...] = ()
    data_locations: tuple[str, ...] = ()
    """Its data files as it names them, from its folder."""
    folder: ModelFolder | None = None
    """If its companions are to go along."""
    context_files: Mapping[str, FileRange] = field(default_factory=dict)
    """What its EPContext nodes name, by their paths from its folder."""

    @property
    def files(self) -> list[Path]:
        """All that it was read from."""
        companions = self.folder.companions.values() if self.folder else ()
        contexts = (each.path for each in self.context_files.values())
        return [self.path, *self.data_files, *contexts, *companions] if self.path else []

    @property
    def name(self) -> str:
        return self.path.name if self.path else self.header.graph.name or "model"

    @property
    def size(self) -> int:
        return sum(item.size for item in (*self.nodes, *self.weights, *self.functions))

    def opset(self, domain: str = "") -> int:
        imports = self.header.opset_import
        return max((i.version for i in imports if standard(i.domain) == domain), default=0)


def standard(domain: str) -> str:
    """The default domain has two spellings; return the short one."""
    return "" if domain == "ai.onnx" else domain


def weight_name(weight: Weight) -> str:
    return weight.name if isinstance(weight, TensorProto) else weight.values.name


def weight_type(weight: Weight) -> int:
    return weight.data_type if isinstance(weight, TensorProto) else weight.values.data_type


def function_id(function: FunctionProto) -> FunctionId:
    return function.domain, function.name, function.overload


def called_id(node: NodeProto) -> FunctionId:
    return node.domain, node.op_type, node.overload


def copy_of(message: Copied) -> Copied:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate
