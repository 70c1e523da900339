"""Checking static parts against a dynamic model, at the sizes that were fixed."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ValueInfoProto, helper

from ..errors import InfeasibleError, RunError, VerificationError
from ..folder.manifest import Manifest
from ..inputs.roles import Roles
from ..model.files.model import copy_of
from ..model.files.write import encode_mapped
from ..model.graph.flow import Flow, port_of
from ..ort.devices import CPU
from ..ort.stage import Stage
from ..ort.values import Port
from ..split.probe.workload import Workload
from ..split.rewrite.fix_dims import FixDims
from .runs import exact_settings

Declared = list[int | str | None] | None


def as_it_was_split(source: Flow, manifest: Manifest, workload: Workload) -> tuple[Flow, Workload]:
    """Return the model and its workload, with any sizes that were fixed for the parts."""
    if not any(entry.kind == FixDims.kind for entry in manifest.rewrites):
        return source, workload
    header = copy_of(source.model.header)
    for value in header.graph.input:
        if _narrows(shape := _shape_in(manifest.inputs, value), port_of(value).shape):
            _declare(value, shape)
    for value in header.graph.output:
        _declare(value, _shape_in(manifest.outputs, value))
    fixed = Flow(replace(source.model, header=header))
    return fixed, workload.for_open_axes(fixed)


def check_fixed_shapes(
    source: Flow, roles: Roles, shapes: Mapping[str, NDArray[Any]], workload: Workload
) -> None:
    """Raise VerificationError unless the model's Shape nodes give the constants in `shapes`.

    A model that does not run passes here, since the check of its outputs then reports that.
    """
    header = copy_of(source.model.header)
    del header.graph.output[:]
    header.graph.output.extend(ValueInfoProto(name=name) for name in shapes)
    model = encode_mapped(replace(source.model, header=header))
    settings = exact_settings(source, workload)
    with (
        suppress(RunError, InfeasibleError),
        closing(Stage(model, "the model", CPU, settings)) as stage,
    ):
        _, found = workload.sampler(source, roles).first_accepted(stage.run_to_host)
        for name, shape in found.items():
            if not np.array_equal(shape, shapes[name]):
                raise VerificationError(
                    f"{name!r} is {shape.tolist()} in the model, and "
                    f"{shapes[name].tolist()} in the parts"
                )


def _shape_in(ports: Sequence[Port], value: ValueInfoProto) -> Declared:
    return next((port.shape for port in ports if port.name == value.name), None)


def _narrows(fixed: Declared, declared: Declared) -> bool:
    """Tell whether `fixed` is a known shape that keeps any rank and sizes that are `declared`."""
    if fixed is None or declared is None:
        return fixed is not None
    pairs = zip(fixed, declared, strict=False)
    return len(fixed) == len(declared) and all(a == b or not isinstance(b, int) for a, b in pairs)


def _declare(value: ValueInfoProto, shape: Declared) -> None:
    if shape is not None:
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
