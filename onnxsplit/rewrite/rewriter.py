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
    """A model as far as it has been rewritten. A row of edits to single nodes shares one editor."""

    def __init__(self, analysis: Analysis, duplicates: DuplicateFinder) -> None:
        self._model, self.analyse, self.duplicates = analysis.model, analysis.of, duplicates
        self._editor: Editor | None = None

    def editor(self) -> Editor:
        self._editor = self._editor or Editor(self._model)
        return self._editor

    def model(self) -> Model:
        if self._editor:
            self.restart(self._editor.finish())
        return self._model

    def restart(self, model: Model) -> None:
        self._model, self._editor = model, None


class Rewriter(ABC):
    """One kind of rewrite."""

    kind: ClassVar[str]
    """Its name in a manifest."""
    version: ClassVar[int] = 1
    """Raised whenever the same rewrite gives other nodes than before."""

    @abstractmethod
    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied: ...


class Shrinker(Rewriter):
    """A rewrite that makes a whole model smaller."""

    @abstractmethod
    def shrink(self, workspace: Workspace) -> Model: ...

    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        before, after = workspace.model(), self.shrink(workspace)
        workspace.restart(after)
        saved = before.size + before.header.ByteSize() - after.size - after.header.ByteSize()
        return Applied(rewrite, f"{self.kind} saved {format_size(max(saved, 0))}")


class Divider(Rewriter):
    """A rewrite that turns one node into pieces, so that a cut may fall between them."""

    opens_wrappers: ClassVar[bool] = False
    """Wrappers are opened unasked; other nodes are divided only if the caller allows it."""

    @abstractmethod
    def handles(self, flow: Flow, task: int) -> bool: ...

    @abstractmethod
    def finest(self, analysis: Analysis, editor: Editor, task: int, pieces: int) -> Rewrite:
        """Ask for about `pieces` pieces, or all that a wrapper holds; or raise Indivisible.

        `editor` is one of the analysed model, for trials. Its edits are thrown away.
        """

    def looks_divisible(self, editor: Editor, node: NodeProto) -> bool:
        """Judge by a node's form alone, without reading its weights or trees."""
        return True


class Slicer(Divider):
    """A divider whose pieces are alike, and may run in any order."""

    @abstractmethod
    def slice(self, editor: Editor, item: Item[NodeProto], rewrite: Rewrite) -> list[str]:
        """Return each piece's output."""

    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        editor = workspace.editor()
        item = editor.producers[rewrite.target]
        op_type, pieces = item.proto.op_type, tuple(self.slice(editor, item, rewrite))
        summary = f"sliced {op_type} {rewrite.target!r} into {plural(len(pieces), 'piece')}"
        return Applied(rewrite, summary, pieces, interchangeable=True)


def target_of(flow: Flow, task: int) -> str:
    return next(iter(flow.writes[task]), "")


def grain_for(length: int, pieces: int) -> int:
    """Return a piece's length. It is a power of two, to agree with any quantisation block."""
    return 1 << (max(length // pieces, 1).bit_length() - 1)
