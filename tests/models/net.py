"""A small graph builder, with seeded weights and recorded feeds."""

import itertools
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 32
BATCH = 3
ROWS = ("batch", WIDTH)
FLOAT = TensorProto.FLOAT
INT64 = TensorProto.INT64
BOOL = TensorProto.BOOL
MS = "com.microsoft"
ML = "ai.onnx.ml"
LOCAL = "local"


class Net:
    """A graph under construction, with its feeds and its place on disk."""

    def __init__(self, name: str, folder: Path):
        self.name = name
        self.folder = folder
        self.ir_version = 10
        self.opsets = {"": 21}
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.serial = itertools.count()
        self.graph = onnx.GraphProto(name=name)
        self.functions = []
        self.metadata = {}
        self.feeds = {}

    def fresh(self, stem):
        return f"{stem}_{next(self.serial)}"

    def scope(self, stem):
        """Start a subgraph that shares this graph's names and opsets."""
        inner = Net(self.fresh(stem), self.folder)
        inner.rng, inner.serial, inner.opsets = self.rng, self.serial, self.opsets
        return inner

    def normal(self, *shape, scale=1.0, dtype=np.float32):
        return (self.rng.standard_normal(shape) * scale).astype(dtype)

    def matrix(self, rows=WIDTH, cols=WIDTH, dtype=np.float32):
        return self.normal(rows, cols, scale=rows**-0.5, dtype=dtype)

    def declare(self, name, shape=ROWS, elem=FLOAT):
        """Add an input that has no feed."""
        self.graph.input.append(helper.make_tensor_value_info(name, elem, shape))
        return name

    def input(self, name="x", value=None, shape=ROWS):
        """Add an input and record its feed."""
        value = self.normal(BATCH, WIDTH) if value is None else np.asarray(value)
        self.feeds[name] = value
        if value.dtype.kind == "U":
            return self.declare(name, shape, TensorProto.STRING)
        return self.declare(name, shape, helper.np_dtype_to_tensor_dtype(value.dtype))

    def output(self, name, shape=ROWS, elem=FLOAT):
        self.graph.output.append(helper.make_tensor_value_info(name, elem, shape))

    def init(self, value, name=None):
        name = name or self.fresh("param")
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def ints(self, value):
        return self.init(np.array(value, np.int64))

    def weight(self, rows=WIDTH, cols=WIDTH, name=None, dtype=np.float32):
        return self.init(self.matrix(rows, cols, dtype), name or self.fresh("weight"))

    def constant(self, value):
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def op(self, kind, *inputs, out=1, domain="", **attrs):
        """Add a node. ``out`` is a count, a name, or a list of names."""
        if isinstance(out, int):
            out = [self.fresh(kind.lower()) for _ in range(out)]
        elif isinstance(out, str):
            out = [out]
        self.opsets.setdefault(domain, 3 if domain == ML else 1)
        name = self.fresh(kind)
        self.graph.node.append(
            helper.make_node(kind, inputs, out, name, domain=domain or None, **attrs)
        )
        return out[0] if len(out) == 1 else out

    def dense(self, x, weight=None, out=1):
        """Add one weighty layer: MatMul, then Tanh."""
        return self.op("Tanh", self.op("MatMul", x, weight or self.weight()), out=out)

    def stack(self, x, depth, out=1):
        for _ in range(depth - 1):
            x = self.dense(x)
        return self.dense(x, out=out)

    def finish(self, x, depth=0, shape=ROWS, elem=FLOAT):
        """Add ``depth`` more layers and expose the result as ``y``."""
        y = self.stack(x, depth, "y") if depth else self.op("Identity", x, out="y")
        self.output(y, shape, elem)

    def branch(self, build):
        """Return an If branch whose one output is ``build(scope)``."""
        inner = self.scope("branch")
        inner.output(build(inner))
        return inner.graph

    def choose(self, flag, then, otherwise):
        return self.op(
            "If",
            flag,
            then_branch=self.branch(then),
            else_branch=self.branch(otherwise),
        )

    def repeat(self, count, x, build):
        """Add a Loop that applies ``build(scope, state)`` ``count`` times."""
        body = self.scope("body")
        body.declare(body.fresh("step"), [], INT64)
        going = body.declare(body.fresh("going"), [], BOOL)
        state = body.declare(body.fresh("state"))
        body.output(body.op("Identity", going), [], BOOL)
        body.output(build(body, state))
        return self.op("Loop", self.ints(count), self.init(True), x, body=body.graph)

    def function(self, name, inputs, build, domain=LOCAL):
        """Define a local function whose one output is ``build(scope, *inputs)``."""
        body = self.scope(name)
        body.opsets = {"": self.opsets[""]}
        result = build(body, *inputs)
        opsets = list(itertools.starmap(helper.make_opsetid, body.opsets.items()))
        made = helper.make_function(domain, name, inputs, [result], body.graph.node, opsets)
        self.functions.append(made)
        return made

    def externalize(self, tensors, location):
        """Move the tensors' bytes to one file, replacing any older copy."""
        blob = bytearray()
        for tensor in tensors:
            blob += bytes(-len(blob) % 64)
            size = len(tensor.raw_data)
            entries = {"location": location, "offset": len(blob), "length": size}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
            blob += tensor.raw_data
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
        path = self.folder / location
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, blob)

    def model(self):
        model = helper.make_model(
            self.graph,
            ir_version=self.ir_version,
            opset_imports=itertools.starmap(helper.make_opsetid, self.opsets.items()),
            functions=self.functions,
        )
        helper.set_model_props(model, self.metadata)
        return model

    def save(self):
        path = self.folder / f"{self.name}.onnx"
        replace_file(path, self.model().SerializeToString())
        np.savez(self.folder / f"{self.name}.inputs.npz", **self.feeds)
        return path


def replace_file(path, data):
    """Write a plain file, even where a link stood before."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
