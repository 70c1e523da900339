"""Our own rules for output shapes, where inference knows less than is certain, or is wrong."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

from onnx import TensorProto

from ..model.model import standard
from ..model.walk import attribute
from .contrib import certain_types
from .inference import Types
from .operation import Operation
from .operators import MICROSOFT, ML, is_standard
from .value_type import Dim, Dims, ValueType

_ML_RANKS = {
    **dict.fromkeys(
        ["DictVectorizer", "FeatureVectorizer", "LinearRegressor", "SVMRegressor"], (2,)
    ),
    "TreeEnsembleRegressor": (2,),
    "TreeEnsembleClassifier": (1, 2),
    "SVMClassifier": (1, 2),
}


def by_our_rules(operation: Operation, inferred: Types) -> Types:
    """Return the types that were inferred of a node's outputs, completed or corrected."""
    node, found = operation.node, list(inferred)
    domain, op = standard(node.domain), node.op_type
    if domain == ML:
        return _by_ml_rules(operation, found)
    if (domain, op) == ("", "Attention"):
        return _attention(operation)
    if op in ("DFT", "MaxUnpool") and not domain and not (found[0] and found[0].ranked):
        first = operation.types.get(operation.operand(0))
        return [first and first.rank_only()]
    if op in ("MeanVarianceNormalization", "STFT") and not any(found):
        found = [operation.types.get(operation.operand(0))]
    if domain in ("", MICROSOFT) and op in _RULES and found and found[0]:
        found[0] = found[0]._replace(dims=_RULES[op](operation))
    if domain in ("", MICROSOFT) and not is_standard(domain, op):
        return certain_types(operation, found)
    return found


def _attention(operation: Operation) -> Types:
    """Return the types of an Attention's result, its two caches and its scores.

    onnx takes a size that it does not know for 0, and gives the caches no type without a past.
    """
    query, key, value = (operation.types.get(operation.operand(place)) for place in range(3))
    if not (query and key and value):
        return [None] * len(operation.node.output)

    def by_head(place: int, heads_attribute: str) -> tuple[Dim, ...]:
        """Return an operand's rows, heads, tokens and head size, though it may have three axes."""
        dims, heads = operation.dims(place) or (), attribute(operation.node, heads_attribute)
        if len(dims) != 3:
            return dims if len(dims) == 4 else (None,) * 4
        return (
            dims[0],
            heads,
            dims[1],
            dims[2] // heads if isinstance(dims[2], int) and heads else None,
        )

    rows, heads, queries, _ = by_head(0, "q_num_heads")
    _, kv_heads, keys, key_size = by_head(1, "kv_num_heads")
    value_size = by_head(2, "kv_num_heads")[3]
    if operation.operand(4):
        past = by_head(4, "kv_num_heads")[2]
        keys = past + keys if isinstance(past, int) and isinstance(keys, int) else None
    width = heads * value_size if isinstance(heads, int) and isinstance(value_size, int) else None
    results = {3: (rows, queries, width), 4: (rows, heads, queries, value_size)}
    return [
        query._replace(dims=results.get(len(query.dims or ()))),
        key._replace(dims=(rows, kv_heads, keys, key_size)),
        value._replace(dims=(rows, kv_heads, keys, value_size)),
        query._replace(dims=(rows, heads, queries, keys)),
    ][: len(operation.node.output)]


def _listed(operation: Operation, place: int) -> list[Dim] | None:
    """Return the sizes that an operand lists, with None for the unknown ones."""
    return operation.elements(place) if len(operation.dims(place) or ()) == 1 else None


def _constant_of_shape(operation: Operation) -> Dims:
    sizes = _listed(operation, 0)
    return None if sizes is None else tuple(sizes)


def _expand(operation: Operation) -> Dims:
    dims, sizes = operation.dims(0), _listed(operation, 1)
    if dims is None or sizes is None:
        return None
    pairs = zip_longest(reversed(dims), reversed(sizes), fillvalue=1)
    return tuple(itertools.starmap(_broadcast, pairs))[::-1]


def _broadcast(first: Dim, second: Dim) -> Dim:
    """Return the size that two sizes broadcast to, or None if that is not known."""
    if first == second or second == 1:
        return first
    if first == 1:
        return second
    return next((dim for dim in (first, second) if isinstance(dim, int)), None)


def _reshape(operation: Operation) -> Dims:
    dims, sizes = operation.dims(0), _listed(operation, 1)
    if sizes is None:
        return None
    for axis, size in enumerate(sizes):
        if size == 0 and not attribute(operation.node, "allowzero"):
            sizes[axis] = dims[axis] if dims and axis < len(dims) else None
    others = [size for size in sizes if size != -1]
    return tuple(_remainder(dims, others) if size == -1 else size for size in sizes)


def _remainder(dims: Dims, others: Sequence[Dim]) -> Dim:
    """Return the size that a Reshape's -1 stands for, or None if that is not known.

    It is the size that, times the `others`, makes as many elements as `dims` does.
    """
    if dims is None or None in (*dims, *others):
        return None
    names, other_names = (Counter(d for d in each if isinstance(d, str)) for each in (dims, others))
    count, other_count = (
        math.prod(d for d in each if isinstance(d, int)) for each in (dims, others)
    )
    left = list((names - other_names).elements())
    if other_names - names or other_count < 1 or count % other_count:
        return None
    if not left:
        return count // other_count
    return left[0] if len(left) == 1 and count == other_count else None


def _stft(operation: Operation) -> Dims:
    """Return the dims of an STFT's output.

    torch leaves out the signal's axis for real and imaginary parts. onnx's inference then fails,
    though onnxruntime runs the node.
    """
    signal, step, window = (
        operation.dims(0) or (None, None),
        operation.elements(1),
        operation.dims(2),
    )
    length = (window or operation.elements(3) or [None])[0]
    if not isinstance(length, int):
        return signal[0], None, None, 2
    bins = length // 2 + 1 if attribute(operation.node, "onesided", 1) else length
    samples, hop = signal[1 % len(signal)], (step or [None])[0]
    known = isinstance(samples, int) and isinstance(hop, int) and hop > 0 and samples >= length
    return signal[0], (samples - length) // hop + 1 if known else None, bins, 2  # type: ignore[operator]


_RULES: Mapping[str, Callable[[Operation], Dims]] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "MeanVarianceNormalization": lambda operation: operation.dims(0),
    "Reshape": _reshape,
    "STFT": _stft,
}


def _by_ml_rules(operation: Operation, found: list[ValueType | None]) -> Types:
    """Complete the types of the scikit-learn operators for which onnx gives no or a wrong shape."""
    op, first = operation.node.op_type, operation.types.get(operation.operand(0))
    if first and op in ("Imputer", "Normalizer", "Scaler"):
        return [first if op == "Imputer" else first._replace(element=TensorProto.FLOAT)]
    if first and op == "ArrayFeatureExtractor":  # a vector gives one row
        picked = operation.types.get(operation.operand(1))
        count = math.prod(picked.sizes) if picked and picked.is_static else None
        return [first._replace(dims=(*(first.dims[:-1] or [1]), count) if first.dims else None)]
    for place, rank in enumerate(_ML_RANKS.get(op, ())[: len(found)]):
        typed = found[place]
        if typed and not typed.ranked:
            found[place] = typed._replace(dims=(None,) * rank)
        elif not typed and rank == 2:  # scores are floats; labels may be anything
            found[place] = ValueType(TensorProto.FLOAT, (None, None))
    return found
