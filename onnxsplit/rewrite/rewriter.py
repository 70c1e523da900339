"""The interface of every kind of rewrite. `apply.REWRITERS` lists the kinds."""

from abc import ABC, abstractmethod
from typing import ClassVar

from onnx import NodeProto

from ..cuts.analysis import Analysis
from ..graph.flow import Flow
from ..model.model import Item, Model
from ..units import format_size, plural
from .duplicates import DuplicateFinder
from .editor import Editor
from .records import Applied, Rewrite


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
