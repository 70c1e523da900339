"""What a model is run with: inputs, dimensions, roles, providers and operator libraries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from ...arguments import listed, option, whole_number
from ...errors import InputError, InputTypeError
from ...inputs.plain_steps import load_step
from ...inputs.roles import Corrections, Roles, parse_roles
from ...model.files.model import Model
from ...model.graph.flow import Flow
from ...model.graph.inference import Inference, ort_types
from ...model.graph.types import axis_names
from ...model.graph.value_type import Shape
from ...model.independence.prove import Prover
from ...model.roles.find import find_roles
from ...ort.devices import CPU, Device, DeviceSpec, cuda_works, parse_device
from ...ort.feeds import Feeds, FeedSource
from ...ort.sessions import Libraries, library_paths
from ...ort.values import Port
from ..cuts.analysis import Analysis
from .samples import Sampler

Providers = str | Sequence[DeviceSpec]
EstimateFor = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Workload:
    """The caller's options for running a model, checked once."""

    ports: Sequence[Port]
    inputs: FeedSource | None
    dims: Mapping[str, int]
    providers: Sequence[Device] | None
    custom_ops: Sequence[str]
    corrections: Corrections
    estimate_for: EstimateFor | None = None
    _loaded: list[Feeds] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        ports: Sequence[Port],
        inputs: FeedSource | None = None,
        dims: Mapping[str, int] | None = None,
        providers: Providers | None = None,
        custom_ops: Libraries | None = None,
        roles: Mapping[str, str] | None = None,
    ) -> "Workload":
        """Check and parse the caller's options for a model whose inputs are `ports`."""
        if not isinstance(dims, Mapping | None):
            raise InputTypeError(f"dims maps names to sizes, as in {{'batch': 1}}, not {dims!r}.")
        if inputs is not None and dims:
            raise InputError(
                f"{option('inputs')} already fixes every dimension. Leave out {option('dims')}."
            )
        specs = providers.split(",") if isinstance(providers, str) else providers
        if specs is not None and not listed("providers", specs):
            raise InputError("the list of providers is empty. Name one, such as cpu.")
        return cls(
            ports,
            inputs,
            {name: whole_number(f"the size of {name!r}", n, 0) for name, n in (dims or {}).items()},
            None if specs is None else [parse_device(spec) for spec in specs],
            library_paths(custom_ops),
            parse_roles(roles, ports),
        )

    @property
    def device(self) -> Device:
        """The device on which times are measured: the first provider, or else the CPU."""
        return self.providers[0] if self.providers else CPU

    @property
    def is_for_cuda(self) -> bool:
        """Whether to estimate memory for CUDA: as asked, by the providers, or if it works."""
        if self.estimate_for:
            return self.estimate_for == "cuda"
        return any(d.memory == "cuda" for d in self.providers) if self.providers else cuda_works()

    def for_open_axes(self, flow: Flow) -> "Workload":
        """Return the workload without the `dims` that a model no longer has, as they were fixed."""
        names = axis_names(flow)
        still_open = {k: n for k, n in self.dims.items() if any(a.startswith(k) for a in names)}
        return replace(self, dims=still_open)

    def analyse(self, model: Model) -> Analysis:
        """Return the analysis of a model at this workload's shapes, with its corrections."""
        ask = partial(ort_types, self.custom_ops)
        return Analysis(model, self._shapes, ask, self.corrections, self.is_for_cuda)

    def find_roles(self, flow: Flow) -> Roles:
        """Return the roles of a model that is only to be run, and so needs no analysis."""
        return find_roles(flow, self._inference(flow), self.corrections)

    def prover(self, flow: Flow, roles: Roles) -> Prover:
        return Prover(flow, self._inference(flow), roles)

    def feeds(self, roles: Roles) -> Feeds | None:
        """Return the user's inputs, with empty caches if they have none, or None if not given.

        They are read only once.
        """
        if self.inputs is not None and not self._loaded:
            self._loaded.append(load_step(self.inputs, self.ports, roles))
        return next(iter(self._loaded), None)

    def sampler(self, flow: Flow, roles: Roles, sessions: int = 1) -> Sampler:
        """Return the source of samples for some `sessions` on the CPU, or 0 for another device."""
        given, inference = self.feeds(roles), self._inference(flow)
        return Sampler(flow, roles, inference, self.dims, given, sessions)

    def _shapes(self, flow: Flow, roles: Roles) -> Mapping[str, Shape]:
        return self.sampler(flow, roles).planning_shapes()

    def _inference(self, flow: Flow) -> Inference:
        return Inference(flow.model, partial(ort_types, self.custom_ops))
