"""The node cases of onnx's own backend tests."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: dict
    rtol: float
    atol: float


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def by_name(declared, values):
    return {port.name: as_array(value) for port, value in zip(declared, values, strict=True)}


@cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = [case for case in collect_testcases(None) if case.model]
    cases = []
    for case in collected:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        feeds, expected = by_name(graph.input, inputs), by_name(graph.output, outputs)
        cases.append(Case(case.name, case.model, feeds, expected, case.rtol, case.atol))
    return cases
