"""Showing which of a model's outputs are the same in pieces as in the whole run.

The inputs get their axes from their roles, one pass follows those through the graph, and each
output is then judged. If that shows too little, it is tried again under narrower conditions, which
the proof records and a pipeline checks.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from onnx import TensorProto

from ...inputs import proofs as ways
from ...inputs import roles as kinds
from ...inputs.proofs import LEFT, NEW, PAST, RIGHT, ROWS, TOTAL, OddAxis, Proof, axis_symbols
from ...inputs.roles import Role, Roles
from ..files.model import every_node
from ..graph.flow import Flow
from ..graph.inference import Inference
from ..graph.operators import SHAPE_READERS
from ..graph.types import infer_types
from .follow import Follower, Tensors
from .pieces import (
    EITHER,
    FINITE,
    LONGEST,
    ZERO,
    Axis,
    Interval,
    Pieces,
    Size,
    Slots,
    formula,
    hull,
    varies,
)
from .symbolic import Carried, Shape, Tensor, are_alike, compact, free_factors, is_followed

_SHORTEST = 4
"""The fewest tokens for which a limited proof is worth having."""
_MOST_LIMITS = 3
_HIDDEN = Interval(-math.inf, -1e4)


class Prover:
    """The proofs for one model."""

    def __init__(self, flow: Flow, inference: Inference, roles: Roles) -> None:
        self._flow, self._roles = flow, roles
        self._types = cache(lambda: infer_types(flow, inference).types)
        self._passes: dict[tuple[object, ...], tuple[Pieces, Tensors]] = {}
        operators = {node.op_type for node in every_node(flow.model)}
        self._side = RIGHT if "GroupQueryAttention" in operators else LEFT

    def prove(self, way: str, odd: Sequence[OddAxis] = ()) -> Proof:
        """Return what the graph shows of a way of running, for feeds that have the `odd` axes."""
        if fault := ways.ruled_out(way, self._roles):
            return Proof(fault)
        first = None
        may_help = self._roles.of_kind(kinds.POSITIONS) or way == ways.MICRO_BATCHES
        for plain in (False, True) if may_help and self._roles.has_tokens else (False,):
            longest = LONGEST
            for _ in range(1 + _MOST_LIMITS):
                pieces, tensors = self._pass(way, tuple(odd), plain, longest)
                proof = self._judged(way, pieces, tensors)
                first = first or proof
                if self._is_useful(proof):
                    causes = (first.fault, *first.faults.values())
                    limit = None if longest == LONGEST else longest
                    cause = next(filter(None, causes), "") if proof is not first else ""
                    return replace(proof, needs_plain=plain, longest=limit, otherwise=cause)
                longest = next((n for n in pieces.thresholds if _SHORTEST <= n < longest), 0)
                if not (longest and self._roles.has_tokens):
                    break
        return first or Proof()

    def why_not_batched(self, names: Sequence[str]) -> dict[str, str]:
        """Return why each of some tensors does not have independent rows on its first axis."""
        pieces, tensors = self._pass(ways.MICRO_BATCHES, (), False, LONGEST)
        faults = {}
        for name in names:
            first, *others = tensors[name].shape or [()]
            if tensors[name].fault:
                faults[name] = tensors[name].fault
            elif first != (pieces.rows,) or any(map(is_followed, others)):
                faults[name] = ways.NOT_FIRST
        return faults

    def _is_useful(self, proof: Proof) -> bool:
        presents = self._roles.presents
        return not proof.fault and bool(proof.axes.keys() - presents or not proof.faults)

    def _pass(
        self, way: str, odd: tuple[OddAxis, ...], plain: bool, longest: int
    ) -> tuple[Pieces, Tensors]:
        """Follow the graph. A rewind is judged by the pass for chunks."""
        way = ways.CHUNKS if way in ways.REWINDS else way
        if (key := (way, odd, plain, longest)) not in self._passes:
            pieces = Pieces(way, self._side, self._roles.fixed_tokens, longest)
            inputs = {r.name: self._input(pieces, r, odd, plain) for r in self._roles.inputs}
            self._passes[key] = pieces, Follower(self._flow, pieces, self._types).follow(inputs)
        return self._passes[key]

    def _input(self, pieces: Pieces, role: Role, odd: Sequence[OddAxis], plain: bool) -> Tensor:
        """Return an input. Only in micro-batches may masks and counts be anything."""
        declared = self._flow.declared_inputs[role.name].type
        shape = _shape_of(pieces, role, self._roles, odd, plain)
        tensor = Tensor(shape if declared.HasField("tensor_type") else None, name=role.name)
        if declared.tensor_type.elem_type == TensorProto.BOOL:
            tensor.is_bool, tensor.bounds = True, lambda _: EITHER
        if tensor.shape is None:
            if role.batch is not None or role.kind not in (kinds.DATA, kinds.FIXED):
                tensor.fault = f"the input {role.name!r} has no declared shape"
        elif role.kind in kinds.CARRIED:
            if pieces.way == ways.CHUNKS:
                tensor.carried = Carried(role.name, None)
                tensor.fault = f"{role.name!r} is read otherwise than to add the new tokens to it"
        elif role.kind == kinds.POSITIONS and plain:
            _set_formula(pieces, tensor, pieces.length - pieces.new + _token_index(pieces))
        elif plain or pieces.way != ways.MICRO_BATCHES:
            _make_plain(pieces, role, tensor)
        return tensor

    def _judged(self, way: str, pieces: Pieces, tensors: Tensors) -> Proof:
        carried = {role.output or "": role for role in self._roles.of_kind(*kinds.CARRIED)}
        axes: dict[str, int | None] = {}
        faults: dict[str, str] = {}
        if way != ways.MICRO_BATCHES:
            for role in carried.values():
                if fault := _why_not_carried(way, pieces, role, tensors, self._flow):
                    return Proof(fault)
        if way in ways.REWINDS:
            written = (
                r
                for r in carried.values()
                if getattr(tensors[r.output or ""].carried, "written", None) is not None
            )
            return Proof(cleared=[role.name for role in written])
        made_once = {role.output for role in self._roles.carried if role.kind == kinds.FIXED}
        for name in self._flow.declared_outputs:
            is_held = name in carried and carried[name].kind != kinds.APPENDED_CACHE
            if is_held and way != ways.MICRO_BATCHES:
                axes[name] = None
            elif way == ways.CHUNKS and name in made_once and self._roles.of_kind(kinds.HAS_PAST):
                faults[name] = "only the first chunk would make it"
            elif isinstance(found := _joining_axis(pieces, tensors[name]), str):
                faults[name] = found
            else:
                axes[name] = found
        return Proof(axes=axes, faults=faults, side=pieces.side)


def _shape_of(
    pieces: Pieces, role: Role, roles: Roles, odd: Sequence[OddAxis], plain: bool
) -> Shape | None:
    known = {ROWS: pieces.rows, NEW: pieces.new, PAST: pieces.past}
    if plain or pieces.way != ways.MICRO_BATCHES:
        known[TOTAL] = pieces.total
    if (symbols := axis_symbols(role, roles)) is None:
        return None
    axes: list[Axis] = []
    for k, symbol in enumerate(symbols):
        is_one = next((each.is_one for each in odd if each[:2] == (role.name, k)), None)
        if is_one is not None or symbol is None:
            size = 1 if is_one else pieces.unknown((role.name, k))
        else:
            size = (
                symbol if isinstance(symbol, int) else known.get(symbol) or pieces.unknown(symbol)
            )
        is_shared = size == pieces.rows and role.per_row > 1
        axes.append((size, role.per_row) if is_shared else pieces.axis_of(size))
    return tuple(axes)


def _token_index(pieces: Pieces) -> Size:
    if isinstance(pieces.new, int):
        return 0 if pieces.new == 1 else pieces.unknown("a token", True, is_data=True)
    return formula(pieces.token)


def _make_plain(pieces: Pieces, role: Role, tensor: Tensor) -> None:
    """Give a mask or a count the value that it has in a plain step."""
    total = pieces.total if role.batch is None else pieces.length
    counts = {
        kinds.PAST_COUNT: total - pieces.new,
        kinds.NEW_COUNT: pieces.new,
        kinds.TOTAL_COUNT: total,
        kinds.LAST_INDEX: total - 1,
    }
    if role.kind in counts:
        _set_formula(pieces, tensor, counts[role.kind])
    elif role.kind == kinds.HAS_PAST and pieces.way != ways.MICRO_BATCHES:
        _set_formula(pieces, tensor, 1)  # the role says that the other branch computes the same
    elif role.kind == kinds.MASK and role.past is not None:
        grows = tensor.axes[role.past] == (pieces.total,)
        if not grows and pieces.way == ways.CHUNKS:
            tensor.fault = f"{role.name!r} shows fewer slots in a chunk"
        if not role.additive and role.tokens is None:
            fixed = pieces.fixed_mask._replace(varies=bool(tensor.fault))
            _set_formula(pieces, tensor, formula(pieces.mask if grows else fixed))
        elif grows:
            shown, hidden = (ZERO, _HIDDEN) if role.additive else (Interval(1, 1), ZERO)
            hiding = {Slots.PADDING} | ({Slots.FUTURE} if role.tokens is not None else set())
            either = hull([shown, hidden])
            tensor.bounds = lambda s: either if s == Slots.ALL else hidden if s in hiding else shown


def _set_formula(pieces: Pieces, tensor: Tensor, value: Size) -> None:
    tensor.formulas = np.full(compact(tensor.axes), value, object)
    tensor.bounds = lambda slots: pieces.bounds(value, slots)
    tensor.fault = "" if pieces.is_steady(value) else f"{tensor.name!r} depends on the length"


def _joining_axis(pieces: Pieces, output: Tensor) -> int | str | None:
    """Return the axis that joins an output's pieces, None if the last is whole, or a fault."""
    followed = [(k, axis) for k, axis in enumerate(output.shape or ()) if is_followed(axis)]
    own = pieces.new if pieces.way == ways.CHUNKS else pieces.rows
    if output.fault or not followed:
        return output.fault or None
    (k, (first, *inner)), *others = followed
    if first == pieces.total and pieces.way == ways.CHUNKS and not (others or inner):
        return None
    is_in_order = first == own and not others and not any(map(varies, inner))
    return k if is_in_order else "its pieces would not join along one axis"


def _why_not_carried(way: str, pieces: Pieces, role: Role, tensors: Tensors, flow: Flow) -> str:
    """Return why a piece does not leave a cache or a state as the whole would, or "" if it does."""
    past, present = tensors[role.name], tensors[role.output or ""]
    if present.fault and way != ways.REWIND:  # which needs only the earlier slots to be untouched
        return present.fault
    if way == ways.DECODE_BATCHES:
        if not _keeps_its_rows(pieces, role, past, present):
            return f"{role.output!r} is not laid out as {role.name!r} is"
    elif role.kind == kinds.APPENDED_CACHE:  # a sequence itself adds the output to the input
        readers = (k for k in flow.readers.get(role.name, ()) if flow.ops[k] not in SHAPE_READERS)
        uses = [(flow.ops[k], *flow.nodes[k].input) for k in readers]
        if way != ways.REWIND and uses != [("Concat", role.name, role.output)]:
            return f"the model adds something other than {role.output!r} to {role.name!r}"
    elif not _is_extended(role.name, past, present):
        return f"{role.output!r} is not just {role.name!r} with the new tokens added"
    return ""


def _keeps_its_rows(pieces: Pieces, role: Role, past: Tensor, present: Tensor) -> bool:
    """Tell whether an output has its rows and slots where its input has, and no NaN as padding."""
    if past.shape is None or present.shape is None or len(past.shape) != len(present.shape):
        return False
    grown = ((pieces.total,) if axis == (pieces.past,) else axis for axis in past.shape)
    pairs = zip(grown, present.shape, strict=True)
    is_padded = pieces.is_left_padded and role.kind == kinds.CACHE
    is_finite = not is_padded or hull([present.bounds(Slots.PADDING), FINITE]) == FINITE
    return is_finite and all(are_alike(a, b) or not is_followed(a + b) for a, b in pairs)


def _is_extended(name: str, past: Tensor, present: Tensor) -> bool:
    """Tell whether an output is the input `name` with the new tokens, and each element in place."""
    carried = present.carried
    if not (carried and carried.name == name and carried.is_extended):
        return False
    if (places := carried.places) is None:
        return True
    free = [[bool(free_factors((axis,))) for axis in x.shape or ()] for x in (past, present)]
    is_in_order = bool((places.ravel() == np.arange(places.size)).all())
    return is_in_order and places.shape == compact(past.axes) and free[0] == free[1]
