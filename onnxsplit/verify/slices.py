"""Checking that the slices of a weight, side by side, are the source's own bytes."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from ..model.model import Weight
from ..model.payload import InMemory, Joined, Payload
from ..model.store import Store
from ..model.tensors import raw_bytes

_BLOCK = 4 << 20


def slices_difference(
    slices: Sequence[Weight], our_store: Store, whole: Weight, store: Store
) -> str | None:
    """Say how `slices`, joined along their shorter axis, differ from `whole`, or return None."""
    dense = [each for each in slices if isinstance(each, TensorProto)]
    if len(dense) < len(slices) or not isinstance(whole, TensorProto):
        return "has another shape"
    if any(
        (each.data_type, len(each.dims)) != (whole.data_type, len(whole.dims)) for each in dense
    ):
        return "has another type or rank"
    axes = {
        axis for each in dense for axis, size in enumerate(each.dims) if size != whole.dims[axis]
    }
    axis = min(axes)
    if len(axes) > 1 or sum(each.dims[axis] for each in dense) != whole.dims[axis]:
        return "has slices that do not add up to its shape"
    rows, source = math.prod(whole.dims[:axis]), raw_bytes(whole, store)
    pieces = [raw_bytes(each, our_store) for each in dense]
    if (
        not rows
        or any(piece.size % rows for piece in pieces)
        or sum(p.size for p in pieces) != source.size
    ):
        return "has slices that do not divide at a byte"
    return None if _interleave_to(pieces, source, rows) else "has slices with other data"


def _interleave_to(pieces: Sequence[Payload], source: Payload, rows: int) -> bool:
    """Tell whether each row of `source` is the concatenation of the same row of every slice."""
    at_once = max(_BLOCK * rows // max(source.size, 1), 1)
    for first in range(0, rows, at_once):
        count = min(at_once, rows - first)
        expected, *blocks = (
            data.span(first * data.size // rows, (first + count) * data.size // rows)
            for data in (source, *pieces)
        )
        if count == 1:  # one row may be most of the weight
            joined: Payload = Joined(*blocks)
        else:
            columns = [
                np.frombuffer(block.whole(), np.uint8).reshape(count, -1) for block in blocks
            ]
            joined = InMemory(np.hstack(columns).tobytes())
        if not joined.equals(expected):
            return False
    return True
