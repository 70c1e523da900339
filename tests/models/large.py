"""Large models for benchmarks: `python -m tests.models.large NAME DIR [SCALE]`.

Each builder writes DIR/NAME.onnx and DIR/NAME.inputs.npz. SCALE (default 1) multiplies
its depth. Every model is deterministic and runs on onnxruntime's CPU provider.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, STRING = TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING
FLOAT16, INT32 = TensorProto.FLOAT16, TensorProto.INT32
ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
info = helper.make_tensor_value_info


class Builder:
    """Collects nodes and weights; external weights go straight to disk."""

    def __init__(self, folder: Path, name: str, external: bool = False) -> None:
        self.path = folder / f"{name}.onnx"
        self.data = (folder / f"{name}.onnx.data").open("wb") if external else None
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.rng = np.random.default_rng(0)

    def op(self, kind: str, *inputs: str, out: str = "", **attributes: Any) -> str:
        out = out or f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [out], **attributes))
        return out

    def weight(self, array: np.ndarray) -> str:
        name = f"w_{len(self.weights)}"
        if self.data is None or array.nbytes < 1024:
            self.weights.append(numpy_helper.from_array(array, name))
            return name
        tensor = TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        place = {
            "location": Path(self.data.name).name,
            "offset": self.data.tell(),
            "length": array.nbytes,
        }
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        array.tofile(self.data)
        self.weights.append(tensor)
        return name

    def random(self, rows: int, columns: int) -> np.ndarray:
        return (self.rng.random((rows, columns), np.float32) - 0.5) * (2 / rows**0.5)

    def linear(self, x: str, rows: int, columns: int, out: str = "") -> str:
        return self.op("MatMul", x, self.weight(self.random(rows, columns)), out=out)

    def ints(self, *values: int) -> str:
        return self.weight(np.array(values, np.int64))

    def save(self, inputs: list, outputs: list, feeds: dict[str, np.ndarray]) -> None:
        if self.data is not None:
            self.data.close()
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(ML, 3)]
        if any(node.domain == MICROSOFT for node in self.nodes):
            opsets.append(helper.make_opsetid(MICROSOFT, 1))
        model = onnx.ModelProto(ir_version=8, opset_import=opsets)
        model.graph.name = self.path.stem
        model.graph.node.extend(self.nodes)
        model.graph.input.extend(inputs)
        model.graph.output.extend(outputs)
        while self.weights:
            model.graph.initializer.append(self.weights.pop(0))
        self.path.write_bytes(model.SerializeToString())
        np.savez(self.path.with_suffix(".inputs.npz"), **feeds)


def transformer(b: Builder, layers: int, width: int, vocabulary: int) -> None:
    """A decoder whose layers all read one mask and keep their own key-value cache."""
    heads, size = width // 64, 64
    inputs = [
        info("input_ids", INT64, ["batch", "new"]),
        info("attention_mask", INT64, ["batch", "total"]),
    ]
    outputs = [info("logits", FLOAT, ["batch", "new", vocabulary])]
    feeds = {
        "input_ids": b.rng.integers(0, vocabulary, (1, 4)),
        "attention_mask": np.ones((1, 6), np.int64),
    }
    kept = b.op("Cast", b.op("Unsqueeze", "attention_mask", b.ints(1, 2)), to=FLOAT)
    mask = b.op("Mul", b.op("Sub", kept, b.weight(np.float32([1]))), b.weight(np.float32([1e4])))
    split, merged = b.ints(0, 0, heads, size), b.ints(0, 0, width)

    def norm(x: str) -> str:
        return b.op("LayerNormalization", x, b.weight(1 + b.random(1, width)[0] / 10))

    def project(x: str) -> str:
        y = b.op("Reshape", b.linear(x, width, width), split)
        return b.op("Transpose", y, perm=[0, 2, 1, 3])

    def cached(x: str, name: str) -> str:
        past, present = f"past_key_values.{name}", f"present.{name}"
        inputs.append(info(past, FLOAT, ["batch", heads, "past", size]))
        outputs.append(info(present, FLOAT, ["batch", heads, "total", size]))
        feeds[past] = b.rng.random((1, heads, 2, size), np.float32)
        return b.op("Concat", past, project(x), axis=2, out=present)

    x = b.op("Gather", b.weight(b.random(vocabulary, width) * 50), "input_ids")
    for layer in range(layers):
        h = norm(x)
        query, key, value = project(h), cached(h, f"{layer}.key"), cached(h, f"{layer}.value")
        scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2]))
        mixed = b.op("MatMul", b.op("Softmax", b.op("Add", scores, mask)), value)
        mixed = b.op("Reshape", b.op("Transpose", mixed, perm=[0, 2, 1, 3]), merged)
        x = b.op("Add", x, b.linear(mixed, width, width))
        inner = b.op("Relu", b.linear(norm(x), width, 4 * width))
        x = b.op("Add", x, b.linear(inner, 4 * width, width))
    b.linear(norm(x), width, vocabulary, out="logits")
    b.save(inputs, outputs, feeds)


def decoder(folder: Path, scale: float) -> None:
    """7 GB of external weights, 32 layers."""
    transformer(Builder(folder, "decoder", external=True), int(32 * scale), 2048, 32000)


def embedded(folder: Path, scale: float) -> None:
    """1.3 GB of weights inside the model file, 24 layers."""
    transformer(Builder(folder, "embedded"), int(24 * scale), 1024, 16000)


def fused_transformer(
    b: Builder,
    layers: int,
    int4: bool = False,
    heads: tuple[int, int, int] = (32, 8, 128),
    inner: int = 14336,
    vocabulary: int = 128256,
) -> None:
    """A float16 decoder as onnxruntime-genai builds it for CUDA, by default of Llama 3 8B's shape.

    `heads` has the numbers of query heads and of key-value heads, and their size.
    """
    queries, groups, size = heads
    width = queries * size
    pool = (b.rng.random(1 << 22, np.float32) - 0.5) * (2 / width**0.5)

    def drawn(source: np.ndarray, *shape: int) -> str:
        """Repeating a pool is far faster than drawing billions of numbers."""
        return b.weight(np.resize(source[1 + 2 * len(b.weights) :], shape))

    halves, nibbles = pool.astype(np.float16), b.rng.integers(0, 256, len(pool), np.uint8)

    def linear(x: str, rows: int, columns: int, out: str = "") -> str:
        if not int4:
            return b.op("MatMul", x, drawn(halves, rows, columns), out=out)
        packed = drawn(nibbles, columns, rows // 32, 16), drawn(halves / 4, columns, rows // 32)
        sizes = {"K": rows, "N": columns, "bits": 4, "block_size": 32}
        return b.op("MatMulNBits", x, *packed, out=out, domain=MICROSOFT, **sizes)

    def add_and_norm(x: str, skip: str) -> tuple[str, str]:
        gain = b.weight(np.float16(1 + b.random(1, width)[0] / 10))
        normed = b.op("SkipSimplifiedLayerNormalization", x, skip, gain, domain=MICROSOFT)
        b.nodes[-1].output.extend(["", "", f"{normed}_sum"])
        return f"{normed}_sum", normed

    inputs = [
        info("input_ids", INT64, ["batch_size", "sequence_length"]),
        info("attention_mask", INT64, ["batch_size", "total_sequence_length"]),
    ]
    outputs = [info("logits", FLOAT16, ["batch_size", "sequence_length", vocabulary])]
    feeds = {
        "input_ids": b.rng.integers(0, vocabulary, (1, 4)),
        "attention_mask": np.ones((1, 4), np.int64),
    }
    seen = b.op("ReduceSum", "attention_mask", b.ints(1), keepdims=0)
    last = b.op("Cast", b.op("Sub", seen, b.ints(1)), to=INT32)
    columns = b.op("Gather", b.op("Shape", "attention_mask"), b.weight(np.array(1, np.int64)))
    total = b.op("Cast", columns, to=INT32)
    angles = np.outer(np.arange(8192), 5e5 ** -(np.arange(size // 2) / (size // 2)))
    rotary = [b.weight(np.float16(wave(angles))) for wave in (np.cos, np.sin)]
    x = b.op("Gather", drawn(halves * 50, vocabulary, width), "input_ids")
    h = b.op("SimplifiedLayerNormalization", x, b.weight(np.ones(width, np.float16)))
    for layer in range(layers):
        pasts, presents = (
            [f"{when}.{layer}.{what}" for what in ("key", "value")]
            for when in ("past_key_values", "present")
        )
        for ports, names, length in (inputs, pasts, "past"), (outputs, presents, "total"):
            shape = ["batch_size", groups, f"{length}_sequence_length", size]
            ports += [info(name, FLOAT16, shape) for name in names]
        feeds |= dict.fromkeys(pasts, np.zeros((1, groups, 0, size), np.float16))
        operands = linear(h, width, width + 2 * groups * size), "", "", *pasts, last, total, *rotary
        counts = {"num_heads": queries, "kv_num_heads": groups, "do_rotary": 1}
        mixed = b.op("GroupQueryAttention", *operands, domain=MICROSOFT, **counts)
        b.nodes[-1].output.extend(presents)
        x, h = add_and_norm(x, linear(mixed, width, width))
        gate = linear(h, width, inner)
        gated = b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), linear(h, width, inner))
        x, h = add_and_norm(x, linear(gated, inner, width))
    linear(h, width, vocabulary, out="logits")
    b.save(inputs, outputs, feeds)


def llama(folder: Path, scale: float) -> None:
    """16 GB of float16 in the shape of Llama 3 8B, 32 layers of GroupQueryAttention."""
    fused_transformer(Builder(folder, "llama", external=True), int(32 * scale))


def llama_int4(folder: Path, scale: float) -> None:
    """The same in 5.3 GB, with MatMulNBits for its products."""
    fused_transformer(Builder(folder, "llama_int4", external=True), int(32 * scale), int4=True)


def deep(folder: Path, scale: float) -> None:
    """100,000 nodes in residual blocks that all read one gate."""
    b = Builder(folder, "deep")
    x, gate = "x", b.op("Sigmoid", "gate")
    for _ in range(int(25_000 * scale)):
        x = b.op("Add", x, b.op("Mul", b.op("Tanh", b.linear(x, 8, 8)), gate))
    b.op("Identity", x, out="y")
    inputs = [info("x", FLOAT, ["n", 8]), info("gate", FLOAT, ["n", 8])]
    feeds = {"x": b.random(3, 8), "gate": b.random(3, 8) - 5}
    b.save(inputs, [info("y", FLOAT, ["n", 8])], feeds)


def encoders(folder: Path, scale: float) -> None:
    """1,000 Constant nodes of 80 kB, then 6,000 LabelEncoder nodes; no initializer."""
    b = Builder(folder, "encoders")
    words, numbers = [f"category_{i}" for i in range(100)], list(range(100))
    x = "x"
    for _ in range(int(1000 * scale)):
        ones = numpy_helper.from_array(np.ones(10_000, np.int64))
        x = b.op("Mul", x, b.op("Constant", value=ones))
    for _ in range(int(3000 * scale)):
        x = b.op("LabelEncoder", x, domain=ML, keys_int64s=numbers, values_strings=words)
        x = b.op("LabelEncoder", x, domain=ML, keys_strings=words, values_int64s=numbers)
    b.op("Identity", x, out="y")
    feeds = {"x": b.rng.integers(0, 100, 10_000)}
    b.save([info("x", INT64, [10_000])], [info("y", INT64, [10_000])], feeds)


def branches(folder: Path, scale: float) -> None:
    """100 If nodes whose branches encode an outer value with 100,000 strings each."""
    b = Builder(folder, "branches")
    words, numbers = [f"category_{i}" for i in range(100_000)], list(range(100_000))
    to_word = helper.make_node(
        "LabelEncoder", ["a"], ["b"], domain=ML, keys_int64s=numbers, values_strings=words
    )
    to_number = helper.make_node(
        "LabelEncoder", ["a"], ["b"], domain=ML, keys_strings=words, values_int64s=numbers
    )

    def rewired(template: onnx.NodeProto, source: str, target: str) -> onnx.NodeProto:
        node = onnx.NodeProto()
        node.CopyFrom(template)
        node.input[0], node.output[0] = source, target
        return node

    x = "x"
    for step in range(int(100 * scale)):
        arms = {}
        for arm in ("then_branch", "else_branch"):
            out = f"{arm}_{step}"
            node = rewired(to_word, x, out)
            arms[arm] = helper.make_graph([node], out, [], [info(out, STRING, ["n"])])
        word, x = b.op("If", "flag", **arms), f"number_{step}"
        b.nodes.append(rewired(to_number, word, x))
    b.op("Identity", x, out="y")
    inputs = [info("x", INT64, ["n"]), info("flag", TensorProto.BOOL, [])]
    feeds = {"x": b.rng.integers(0, 100_000, 16), "flag": np.array(True)}
    b.save(inputs, [info("y", INT64, ["n"])], feeds)


def forest(folder: Path, scale: float) -> None:
    """One TreeEnsembleRegressor of 400 trees of depth 10, with hit rates."""
    b = Builder(folder, "forest")
    trees, depth, features = int(400 * scale), 10, 32
    size, inner = 2 ** (depth + 1) - 1, 2**depth - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    leaf = node >= inner
    b.op(
        "TreeEnsembleRegressor",
        b.op("Scaler", "x", domain=ML, offset=[0.5], scale=[2.0]),
        out="y",
        domain=ML,
        n_targets=1,
        base_values=[0.25],
        nodes_treeids=tree.tolist(),
        nodes_nodeids=node.tolist(),
        nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=np.where(leaf, 0, b.rng.integers(0, features, len(node))).tolist(),
        nodes_values=b.rng.uniform(-1, 1, len(node)).tolist(),
        nodes_hitrates=b.rng.random(len(node)).tolist(),
        nodes_truenodeids=np.where(leaf, 0, 2 * node + 1).tolist(),
        nodes_falsenodeids=np.where(leaf, 0, 2 * node + 2).tolist(),
        target_treeids=tree[leaf].tolist(),
        target_nodeids=node[leaf].tolist(),
        target_ids=[0] * int(leaf.sum()),
        target_weights=b.rng.normal(0, 0.1, leaf.sum()).tolist(),
    )
    feeds = {"x": b.rng.random((64, features), np.float32)}
    b.save([info("x", FLOAT, ["n", features])], [info("y", FLOAT, ["n", 1])], feeds)


def repeats(folder: Path, scale: float) -> None:
    """805 MB in 96 blocks; half of it is one 4 MiB matrix stored under 96 names."""
    b = Builder(folder, "repeats")
    common, x = b.random(1024, 1024), "x"
    for _ in range(int(96 * scale)):
        inner = b.op("Tanh", b.op("MatMul", x, b.weight(common)))
        x = b.op("Add", x, b.linear(inner, 1024, 1024))
    b.op("Identity", x, out="y")
    shape = ["n", 1024]
    b.save([info("x", FLOAT, shape)], [info("y", FLOAT, shape)], {"x": b.random(2, 1024)})


MODELS: dict[str, Callable[[Path, float], None]] = {
    build.__name__: build
    for build in (decoder, embedded, llama, llama_int4, deep, encoders, branches, forest, repeats)
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in MODELS:
        sys.exit(f"usage: python -m tests.models.large {{{','.join(MODELS)}}} DIR [SCALE]")
    target = Path(sys.argv[2])
    target.mkdir(parents=True, exist_ok=True)
    MODELS[sys.argv[1]](target, float(sys.argv[3]) if len(sys.argv) > 3 else 1.0)
