"""Finding the tasks that are better left in one part: fused ones, and those around a cache."""

from collections.abc import Iterable, Iterator

from ..graph.flow import Flow
from ..graph.operators import SHAPE_READERS
from ..inputs.roles import Role

_PRODUCTS = {"Conv", "ConvTranspose", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}
_ACTIVATIONS = {
    *("Clip", "Elu", "Erf", "FastGelu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("QuickGelu", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"),
}
_ARITHMETIC = {"Add", "Div", "Mul", "Pow", "Sub"}
_POST_NORM = {"LayerNormalization", "ReduceMean", "Sub"}
_FOLLOWERS = {
    # spelled-out norms
    "ReduceMean": {"Add", "Sub"},
    "Sub": {"Pow"},
    "Pow": {"ReduceMean"},
    "Add": {"Sqrt"},
    "Sqrt": {"Div", "Reciprocal"},
    "Reciprocal": {"Mul"},
    # GELU and SiLU
    "Sigmoid": {"Mul"},
    # quantised products
    "DynamicQuantizeLinear": {"ConvInteger", "MatMulInteger", "Mul"},
    "ConvInteger": {"Cast"},
    "MatMulInteger": {"Cast"},
    "Cast": {"Mul"},
    "Pad": {"AveragePool", "Conv", "MaxPool"},
}


def fused_pairs(flow: Flow) -> Iterator[tuple[int, int]]:
    """Yield each (producer, reader) pair of tasks that onnxruntime may turn into one kernel."""
    sources = flow.sources
    for reader in flow.tasks:
        for producer in sources[reader]:
            if _fuses(flow, producer, reader):
                yield producer, reader


def cache_groups(flow: Flow, caches: Iterable[Role]) -> Iterator[list[int]]:
    """Yield, for each cache, the tasks that read its data and the one that makes its next value."""
    for cache in caches:
        group = [r for r in flow.readers.get(cache.name, ()) if flow.ops[r] not in SHAPE_READERS]
        if cache.output and cache.output in flow.producer and cache.output not in flow.constants:
            yield [*group, flow.producer[cache.output]]


def _fuses(flow: Flow, producer: int, reader: int) -> bool:
    """Tell whether two tasks match a pattern that onnxruntime may fuse."""
    first, second = flow.ops[producer], flow.ops[reader]
    if first == "QuantizeLinear":
        return False
    if first == "DequantizeLinear" or second == "QuantizeLinear":
        return True
    readers = flow.readers.get(flow.writes[producer][0], ())
    if second in _FOLLOWERS.get(first, ()):
        return first != "Cast" or len(readers) == 1
    if (
        first == "Add"
        and second in _POST_NORM
        and all(flow.ops[other] in _POST_NORM for other in readers)
    ):
        return True
    if len(readers) != 1:
        return False
    if second in _ACTIVATIONS or second == "BatchNormalization":
        return first in _PRODUCTS or first in _ARITHMETIC or first == "BatchNormalization"
    if second not in _ARITHMETIC:
        return False
    if not flow.constants.isdisjoint(flow.reads[reader]):  # a bias or a scale
        return first in _PRODUCTS or first in _ARITHMETIC or first in _ACTIVATIONS
    if first == "Add" and second == "Mul":  # the end of a GELU
        return any(flow.ops[source] in ("Erf", "Tanh") for source in flow.sources[producer])
    return first == "Conv" and second == "Add" and producer == max(flow.sources[reader])
