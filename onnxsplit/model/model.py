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
    """Its size in bytes, including its payloads."""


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
    """The paths that the model gives for its data files, relative to its folder."""
    folder: ModelFolder | None = None
    """Its folder, if the companions there are to be copied to the parts."""
    context_files: Mapping[str, FileRange] = field(default_factory=dict)
    """The files that its EPContext nodes name, by their paths relative to its folder."""

    @property
    def files(self) -> list[Path]:
        """All the files that it was read from, and its companions."""
        companions = self.folder.companions.taken.values() if self.folder else ()
        contexts = (each.path for each in self.context_files.values())
        return [self.path, *self.data_files, *contexts, *companions] if self.path else []

    @property
    def name(self) -> str:
        return self.path.name if self.path else self.header.graph.name or "model"

    @property
    def size(self) -> int:
        """The bytes of its nodes, weights and functions, including their payloads."""
        return sum(item.size for item in (*self.nodes, *self.weights, *self.functions))

    def opset(self, domain: str = "") -> int:
        """Return the version at which a domain is imported, or 0 if it is not."""
        imports = self.header.opset_import
        return max((i.version for i in imports if standard(i.domain) == domain), default=0)


def standard(domain: str) -> str:
    """Return a domain's name, with the default domain spelled as "" rather than `ai.onnx`."""
    return "" if domain == "ai.onnx" else domain


def is_sparse(weight: Item[Weight]) -> bool:
    return isinstance(weight.proto, SparseTensorProto)


def weight_name(weight: Weight) -> str:
    return weight.name if isinstance(weight, TensorProto) else weight.values.name


def weight_type(weight: Weight) -> int:
    return weight.data_type if isinstance(weight, TensorProto) else weight.values.data_type


def function_id(function: FunctionProto) -> FunctionId:
    return function.domain, function.name, function.overload


def called_id(node: NodeProto) -> FunctionId:
    """Return the id of the function that a node would call, if the model defined it."""
    return node.domain, node.op_type, node.overload


def copy_of(message: Copied) -> Copied:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate
