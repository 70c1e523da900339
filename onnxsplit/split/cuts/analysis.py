"""Everything that is known of one model's graph, each fact worked out when first needed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from ...arguments import option
from ...inputs.roles import Corrections, Roles
from ...model.files.model import Model
from ...model.files.store import byte_size
from ...model.graph.costs import estimate_flops
from ...model.graph.flow import Flow
from ...model.graph.inference import AskOnnxruntime, Inference
from ...model.graph.operators import is_standard
from ...model.graph.part_contents import TaskConstants
from ...model.graph.shapes import estimate_shapes
from ...model.graph.types import Inferred, infer_types
from ...model.graph.value_type import Shape, ValueType
from ...model.roles.find import find_roles
from ...progress import phase
from .scopes import Scopes
from .trunk import Trunk


class Analysis:
    """A model, with the facts about its graph that planning needs."""

    def __init__(
        self,
        model: Model,
        input_shapes: Callable[[Flow, Roles], Mapping[str, Shape]],
        ort_types: AskOnnxruntime,
        corrections: Corrections,
        is_for_cuda: bool,
    ) -> None:
        with phase("index"):
            self.model, self.flow = model, Flow(model)
        self._input_shapes, self._ort_types = input_shapes, ort_types
        self._corrections = corrections
        self.is_for_cuda = is_for_cuda
        """Whether memory is estimated for CUDA, and not for the CPU."""

    def of(self, model: Model) -> "Analysis":
        """Analyse a rewritten model in the same way as this one. Its ports keep their roles."""
        other = Analysis(
            model, self._input_shapes, self._ort_types, self._corrections, self.is_for_cuda
        )
        other.roles = self.roles
        return other

    @cached_property
    def task_constants(self) -> TaskConstants:
        return TaskConstants(self.flow)

    @cached_property
    def trunk(self) -> Trunk:
        return Trunk(self.flow, self.task_constants)

    @cached_property
    def scopes(self) -> Scopes:
        return Scopes(self.flow, self.task_constants)

    @cached_property
    def roles(self) -> Roles:
        with phase("find roles"):
            return find_roles(self.flow, self.inference, self._corrections)

    @cached_property
    def inference(self) -> Inference:
        return Inference(self.model, self._ort_types)

    @cached_property
    def inferred(self) -> Inferred:
        with phase("infer types"):
            return infer_types(self.flow, self.inference)

    @property
    def types(self) -> dict[str, ValueType]:
        """The types of the values, as far as they hold for every feed and so may be declared."""
        return self.inferred.types

    def advice_on_type(self, name: str) -> str:
        """Say how the caller can make a value's type known. Custom operators have a library."""
        nodes = (self.flow.nodes[k] for k in self.flow.ancestors([name]))
        if all(is_standard(node.domain, node.op_type) for node in nodes):
            return "declare it in value_info"
        return (
            f"pass its operator's library with {option('custom_ops')}, or declare it in value_info"
        )

    @cached_property
    def input_shapes(self) -> Mapping[str, Shape]:
        return self._input_shapes(self.flow, self.roles)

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

    @cached_property
    def flops(self) -> Sequence[float]:
        """Each node's floating-point operations at the estimated shapes."""
        return estimate_flops(self.flow, self.task_constants, self.shapes, self.sizes)
