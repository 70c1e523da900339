"""Stands in for Triton's onnxruntime backend, which is in no wheel. It always runs on the CPU.

It refuses a config by that backend's rules, as they read in its source.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

RENAMED = {"float16": "FP16", "bfloat16": "BF16", "float": "FP32", "double": "FP64"}


def check(port, listed, exactly, is_batched):
    element = port.type.removeprefix("tensor(").removesuffix(")")
    assert listed["data_type"] == f"TYPE_{RENAMED.get(element, element.upper())}", port
    sizes = [size if isinstance(size, int) else -1 for size in port.shape] or [1]
    dims = listed["reshape"]["shape"] if "reshape" in listed else listed["dims"]
    for size, dim in zip(sizes, [-1] * is_batched + dims, strict=True):
        assert size == dim or (size == -1 and not exactly), (port, listed)


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        path = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(path / "model.onnx" if path.is_dir() else path)
        inputs = {port.name: port for port in self.session.get_inputs()}
        outputs = {port.name: port for port in self.session.get_outputs()}
        self.is_batched = config["max_batch_size"] > 0
        assert all(port.type.startswith("tensor(") for port in outputs.values())
        assert {each["name"] for each in config["input"] if not each["optional"]} == inputs.keys()
        inputs |= {port.name: port for port in self.session.get_overridable_initializers()}
        for listed in config["input"]:
            check(inputs[listed["name"]], listed, False, self.is_batched)
        for listed in config["output"]:
            check(outputs[listed["name"]], listed, True, self.is_batched)
        self.scalars = {name for name, port in inputs.items() if not port.shape}
        self.outputs = [listed["name"] for listed in config["output"]]

    def execute(self, requests):
        """A batch is one run. Without batching, there is one request at a time."""
        each = [self.feeds(request) for request in requests]
        if self.is_batched:
            feeds = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
            ends = np.cumsum([len(next(iter(own.values()))) for own in each])
            results = [
                np.split(value, ends[:-1]) for value in self.session.run(self.outputs, feeds)
            ]
        else:
            (feeds,) = each
            results = [[np.atleast_1d(value)] for value in self.session.run(self.outputs, feeds)]
        return [
            triton.InferenceResponse(list(map(triton.Tensor, self.outputs, values)))
            for values in zip(*results, strict=True)
        ]

    def feeds(self, request):
        feeds = {}
        for tensor in request.inputs():
            value = tensor.as_numpy()
            if value.dtype == object:
                value = np.char.decode(value.astype(bytes)).astype(object)
            feeds[tensor.name()] = value.reshape(()) if tensor.name() in self.scalars else value
        return feeds
