"""The interface and the records of every kind of rewrite. `apply.REWRITERS` lists the kinds."""

import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import ClassVar

from onnx import NodeProto, TensorProto

from ...model.files.model import Item, Model
from ...model.files.payloads import Payload
from ...model.files.store import Store, markers, raw_bytes
from ...model.graph.flow import Flow
from ...progress import count
from ...units import format_size, plural
from ..cuts.analysis import Analysis
from .editor import Editor

Shaped = tuple[int, tuple[int | None, ...] | None]
"""An element type, and the dimensions if the rank is known."""


@dataclass(frozen=True)
class Rewrite:
    """A rewrite to be made: its kind, and for a single node, where to divide it."""

    kind: str
    target: str = ""
    """The first output of the node to rewrite."""
    divide_at: tuple[int, ...] = ()
    """The points where the pieces meet, counted in groups of tasks, in channels or in trees."""
    types: Mapping[str, Shaped] = field(default_factory=dict)
    """The inferred types that the rewrite depends on, or those that it is to declare."""


@dataclass(frozen=True)
class Applied:
    """A rewrite that was carried out."""

    rewrite: Rewrite
    summary: str
    pieces: tuple[str, ...] = ()
    """The names of values that the new pieces define, by which the pieces are found in a plan."""
    interchangeable: bool = False
    """Whether the pieces are alike, and may run in any order."""
    final: bool = False
    """Whether opening the pieces again would gain nothing."""

    def joined_within(self, parts: Sequence[int | None]) -> Rewrite:
        """Return the rewrite that divides only between parts, given the part of each piece."""
        points = self.rewrite.divide_at
        if self.interchangeable:  # only their number in each part matters
            counts = [count for _, count in sorted(Counter(part or 0 for part in parts).items())]
            needed = [points[total - 1] for total in accumulate(counts[:-1])]
        else:
            needed = [at for at, (a, b) in zip(points, pairwise(parts), strict=False) if a != b]
        return replace(self.rewrite, divide_at=tuple(needed))


class Indivisible(Exception):
    """The refusal to divide a node. The message says why it must stay whole."""


class DuplicateFinder:
    """A finder of byte-identical tensors. It remembers each marker, so a payload is hashed once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._originals: dict[bytes, bytes] = {}
        self._by_hash: dict[Hashable, list[tuple[bytes, Payload]]] = defaultdict(list)

    def classes(self, tensors: Sequence[TensorProto]) -> list[Hashable]:
        """Return a key for each tensor; keys are equal just when type, shape and bytes are."""
        forms = [(tensor.data_type, *tensor.dims) for tensor in tensors]
        alike: dict[Hashable, int] = defaultdict(int)
        for form in forms:
            alike[form] += 1
        return [
            (form, self._identity(tensor, form) if alike[form] > 1 else None)
            for tensor, form in zip(tensors, forms, strict=True)
        ]

    def _identity(self, tensor: TensorProto, form: Hashable) -> Hashable:
        """Return a small tensor's data, or else the marker of the first tensor with equal data."""
        textual = tensor.data_type == TensorProto.STRING
        found = markers(tensor.SerializeToString())
        if not found:
            return tuple(tensor.string_data) if textual else raw_bytes(tensor, self._store).whole()
        if found[0] in self._originals:
            count("hash cache hits")
            return self._originals[found[0]]
        count("tensors hashed")
        data = self._store[found[0]].fields() if textual else raw_bytes(tensor, self._store)
        checksum = 0
        for chunk in data.chunks():
            checksum = zlib.crc32(chunk, checksum)
        suspects = self._by_hash[form, checksum]
        original = next((m for m, other in suspects if data.equals(other)), None)
        if original is None:
            suspects.append((found[0], data))
        return self._originals.setdefault(found[0], original or found[0])


class Workspace:
    """A model as far as it has been rewritten. Consecutive edits to nodes share one editor."""

    def __init__(self, analysis: Analysis, duplicates: DuplicateFinder) -> None:
        self._model, self.analyse, self.duplicates = analysis.model, analysis.of, duplicates
        self._editor: Editor | None = None

    def editor(self) -> Editor:
        """Return the editor that holds the pending edits, starting one if there is none."""
        self._editor = self._editor or Editor(self._model)
        return self._editor

    def model(self) -> Model:
        """Finish any pending edits, and return the model."""
        if self._editor:
            self.restart(self._editor.finish())
        return self._model

    def restart(self, model: Model) -> None:
        """Go on from `model`, and drop any pending edits."""
        self._model, self._editor = model, None


class Rewriter(ABC):
    """One kind of rewrite."""

    kind: ClassVar[str]
    """Its name in a manifest."""
    version: ClassVar[int] = 1
    """A number that goes up whenever the same rewrite gives other nodes than before."""

    @abstractmethod
    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        """Carry out a rewrite on the workspace's model, and return what was done."""


class Shrinker(Rewriter):
    """A rewrite that makes a whole model smaller."""

    @abstractmethod
    def shrink(self, workspace: Workspace) -> Model:
        """Return a smaller form of the workspace's model."""

    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        before, after = workspace.model(), self.shrink(workspace)
        workspace.restart(after)
        saved = before.size + before.header.ByteSize() - after.size - after.header.ByteSize()
        return Applied(rewrite, f"{self.kind} saved {format_size(max(saved, 0))}")


class Divider(Rewriter):
    """A rewrite that turns one node into pieces, so that a cut may fall between them."""

    opens_wrappers: ClassVar[bool] = False
    """Whether it opens wrappers, which happens unasked. Slicing needs the caller's consent."""

    @abstractmethod
    def handles(self, flow: Flow, task: int) -> bool:
        """Tell whether a task is the kind of node that this divider is for."""

    @abstractmethod
    def finest(self, analysis: Analysis, editor: Editor, task: int, pieces: int) -> Rewrite:
        """Return a rewrite of a task into about `pieces` pieces, or raise Indivisible.

        A wrapper is divided as finely as it can be, whatever `pieces` is. `editor` is an editor of
        the analysed model, for trying the rewrite out. Its edits are thrown away.
        """

    def looks_divisible(self, editor: Editor, node: NodeProto) -> bool:
        """Tell whether a node's form allows dividing it, without reading its weights or trees."""
        return True


class Slicer(Divider):
    """A divider whose pieces are alike, and may run in any order."""

    @abstractmethod
    def slice(self, editor: Editor, item: Item[NodeProto], rewrite: Rewrite) -> list[str]:
        """Replace a node with pieces and the nodes that join them. Return each piece's output."""

    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        editor = workspace.editor()
        item = editor.producers[rewrite.target]
        op_type, pieces = item.proto.op_type, tuple(self.slice(editor, item, rewrite))
        summary = f"sliced {op_type} {rewrite.target!r} into {plural(len(pieces), 'piece')}"
        return Applied(rewrite, summary, pieces, interchangeable=True)


def target_of(flow: Flow, task: int) -> str:
    """Return the name by which a rewrite refers to a task, which is its first output."""
    return next(iter(flow.writes[task]), "")


def grain_for(length: int, pieces: int) -> int:
    """Return the length of a piece, for dividing `length` into about `pieces` pieces.

    It is rounded down to a power of two, to line up with quantisation blocks.
    """
    return 1 << (max(length // pieces, 1).bit_length() - 1)
