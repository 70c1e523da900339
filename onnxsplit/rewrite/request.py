"""A rewrite, stated so fully that repeating it on the same model gives the same bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["strip", "dedupe", "inline", "open", "slice", "forest"]
Shaped = tuple[int, tuple[int | None, ...] | None]
"""An element type, and the dimensions if the rank is known."""


@dataclass(frozen=True)
class Rewrite:
    kind: Kind
    target: str = ""
    """The first output of the node to rewrite."""
    cuts: tuple[int, ...] = ()
    """Where to divide it: in nodes for `open`, channels for `slice` and trees for `forest`."""
    types: Mapping[str, Shaped] = field(default_factory=dict)
    """The inferred types that the rewrite depends on."""


class Indivisible(Exception):
    """A node must stay whole. The message says why."""
