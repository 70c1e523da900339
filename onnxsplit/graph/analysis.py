"""Everything that is known of one model's graph, each fact worked out when first needed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from ..model.model import Model
from ..model.tensors import byte_size
from ..progress import phase
from .caches import Cache, find_caches
from .flow import Flow
from .inference import Inference
from .luggage import Luggage
from .shapes import Shape, estimate_shapes
from .trunk import Trunk
from .types import infer_types
from .value_type import ValueType


class Analysis:
    def __init__(
        self,
        model: Model,
        input_shapes: Callable[[Flow], Mapping[str, Shape]],
        runtime_types: Callable[[Model, Sequence[str]], Mapping[str, ValueType]],
    ) -> None:
        with phase("index"):
            self.model, self.flow = model, Flow(model)
        self._input_shapes, self._runtime_types = input_shapes, runtime_types

    def of(self, model: Model) -> "Analysis":
        """Analyse another model with the same means."""
        return Analysis(model, self._input_shapes, self._runtime_types)

    @cached_property
    def luggage(self) -> Luggage:
        return Luggage(self.flow)

    @cached_property
    def trunk(self) -> Trunk:
        return Trunk(self.flow, self.luggage)

    @cached_property
    def caches(self) -> list[Cache]:
        return find_caches(self.flow)

    @cached_property
    def inference(self) -> Inference:
        return Inference(self.flow)

    @cached_property
    def types(self) -> dict[str, ValueType]:
        with phase("infer types"):
            return infer_types(self.flow, self.inference, partial(self._runtime_types, self.model))

    @cached_property
    def input_shapes(self) -> Mapping[str, Shape]:
        return self._input_shapes(self.flow)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        types = self.types
        with phase("estimate shapes"):
            return estimate_shapes(self.flow, self.inference, types, self.input_shapes)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Each value's bytes at the estimated shapes."""
        known: dict[tuple[int, Shape], int] = {}
        sizes = {}
        for name, shape in self.shapes.items():
            key = (self.types[name].element if name in self.types else 0), shape
            if key not in known:
                known[key] = min(byte_size(*key), 1 << 60)
            sizes[name] = known[key]
        return sizes
