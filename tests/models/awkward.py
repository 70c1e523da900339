"""Small models, each with one trait that makes splitting awkward.

Each is deterministic, under 1 MB, has at least four weights of 1024 or more elements, and runs on
onnxruntime's CPU provider. Its feeds lie beside it, in `<name>.inputs.npz`.
"""

import hashlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..support import link
from .net import BATCH, BOOL, FLOAT, INT64, LOCAL, ML, MS, ROWS, WIDTH, Net

CASES = {}


def case(recipe):
    """File a recipe, which fills in a Net and may return a function to call once it is saved."""
    CASES[recipe.__name__] = recipe
    return recipe


def build(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    net = Net(name, folder)
    afterwards = CASES[name](net)
    path = net.save()
    if afterwards:
        afterwards()
    return path


# Graph topology


@case
def plain_chain(net):
    """The control: eight layers in a row, with model metadata."""
    net.metadata = {"labels": "north,south", "sample_rate": "16000"}
    net.finish(net.input(), 8)


@case
def deep_chain(net):
    """A path of 3000 nodes, deeper than Python's recursion limit."""
    h = net.input()
    for _ in range(6):
        h = net.dense(h)
        for _ in range(498):
            h = net.op("Neg", h)
    net.finish(h)


@case
def unet_skips(net):
    """Nested long skips leave no balanced single-tensor cut."""

    def conv(x, channels):
        kernel = net.init(net.normal(16, channels, 3, 3, scale=(9 * channels) ** -0.5))
        return net.op("Tanh", net.op("Conv", x, kernel, pads=[1, 1, 1, 1]))

    shape = ["batch", 16, "height", "width"]
    h = net.input("x", net.normal(2, 16, 16, 16), shape)
    double = net.init(np.float32([1, 1, 2, 2]))
    skips = []
    for _ in range(3):
        skips.append(conv(h, 16))
        h = net.op("MaxPool", skips[-1], kernel_shape=[2, 2], strides=[2, 2])
    h = conv(h, 16)
    for skip in reversed(skips):
        h = conv(net.op("Concat", net.op("Resize", h, "", double), skip, axis=1), 32)
    net.finish(h, shape=shape)


def attend(net, query, key, value, bias=None):
    """Add single-head attention over [batch, length, width] tensors."""
    scores = net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1]))
    if bias:
        scores = net.op("Add", scores, bias)
    return net.op("MatMul", net.op("Softmax", scores), value)


@case
def shared_mask(net):
    """A bias computed once from the attention mask is read by every layer."""
    shape = ["batch", "length", WIDTH]
    h = net.input("x", net.normal(2, 5, WIDTH), shape)
    mask = np.int64([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]])
    keep = net.op("Cast", net.input("mask", mask, shape[:2]), to=BOOL)
    bias = net.op("Where", keep, net.init(np.float32(0)), net.init(np.float32(-1e4)))
    bias = net.op("Unsqueeze", bias, net.ints([1]))
    for _ in range(6):
        h = net.op("Add", h, attend(net, net.dense(h), h, net.dense(h), bias))
    net.finish(h, shape=shape)


@case
def late_shape(net):
    """Dimensions read from the input, one a scalar, are used at the very end."""
    shape = ["batch", "length", WIDTH]
    x = net.input("x", net.normal(2, 5, WIDTH), shape)
    dims = net.op("Shape", x)
    length = net.op("Gather", dims, net.ints(1))
    h = net.stack(net.op("Reshape", x, net.ints([-1, WIDTH])), 6)
    h = net.op("Div", net.op("Reshape", h, dims), net.op("Cast", length, to=FLOAT))
    net.finish(h, shape=shape)


@case
def late_input(net):
    """One graph input is read only by the last layer."""
    h = net.stack(net.input(), 5)
    net.finish(net.op("Add", h, net.input("late")), 1)


@case
def early_output(net):
    """Early and middle values are outputs too, listed out of graph order."""
    first = net.dense(net.input(), out="first")
    middle = net.stack(first, 2, "middle")
    net.output(middle)
    net.finish(middle, 3)
    net.output(first)


@case
def input_as_output(net):
    """Two outputs are graph inputs: one also used, one only passed through."""
    x = net.input()
    net.finish(x, 6)
    net.output(x)
    net.output(net.input("passenger"))


@case
def initializer_as_output(net):
    """Two outputs are initializers: one a layer's weight, one never read."""
    weight = net.weight(name="exposed_weight")
    net.finish(net.dense(net.stack(net.input(), 2), weight), 3)
    net.output(weight, [WIDTH, WIDTH])
    net.output(net.init(net.normal(4, 2), "anchors"), [4, 2])


@case
def unused_input(net):
    """A fed graph input that no node reads."""
    net.input("token_types", np.int64([0, 1, 0]), ["batch"])
    net.finish(net.input(), 6)


@case
def dead_nodes(net):
    """A heavy branch that reaches no output, and an orphan initializer."""
    early = net.dense(net.input())
    middle = net.stack(early, 2)
    dead = net.dense(net.op("Add", early, middle), net.weight(WIDTH, 256))
    net.weight(WIDTH, 256, "orphan")
    net.finish(middle, 3)
    net.op("Neg", dead)


@case
def kv_cache(net):
    """Each layer has its own past inputs and present outputs."""
    shape = ["batch", "length", WIDTH]
    h = net.input("x", net.normal(2, 2, WIDTH), shape)
    for layer in range(4):
        present = []
        for part in ("key", "value"):
            feed = net.normal(2, 3, WIDTH)
            past = net.input(f"past.{layer}.{part}", feed, ["batch", "past", WIDTH])
            name = f"present.{layer}.{part}"
            present.append(net.op("Concat", past, net.dense(h), axis=1, out=name))
            net.output(name, ["batch", "total", WIDTH])
        h = net.op("Add", h, attend(net, net.dense(h), *present))
    net.finish(h, shape=shape)


@case
def seeded_random(net):
    """An input-free random node looks constant; it is read early and late."""
    noise = net.op("RandomNormal", shape=[1, WIDTH], seed=7.0)
    h = net.stack(net.op("Add", net.input(), noise), 6)
    net.finish(net.op("Mul", h, noise))


# Weights


@case
def tied_weight(net):
    """The first and last layers share one initializer."""
    tied = net.weight(name="tied")
    net.finish(net.dense(net.stack(net.dense(net.input(), tied), 4), tied))


@case
def tied_transpose(net):
    """An embedding table is transposed at the top for use by the last layer."""
    table = net.init(net.normal(64, WIDTH), "table")
    head = net.op("Transpose", table)
    ids = net.input("ids", np.int64([5, 63, 17]), ["batch"])
    h = net.stack(net.op("Gather", table, ids), 6)
    net.finish(net.op("MatMul", h, head), shape=["batch", 64])


@case
def duplicate_initializers(net):
    """Six differently named initializers hold only two byte patterns."""
    h = net.input()
    for values in [net.matrix(), net.matrix()] * 3:
        h = net.dense(h, net.init(values))
    net.finish(h)


@case
def constant_weights(net):
    """All weights are Constant nodes, listed before any computation."""
    h = net.input()
    for weight in [net.constant(net.matrix()) for _ in range(6)]:
        h = net.dense(h, weight)
    net.finish(h)


@case
def shared_constants(net):
    """Small constants, and a chain folded from them, serve every layer."""
    axes = net.op("Constant", value_ints=[1])
    gain = net.op("Sqrt", net.op("Constant", value_float=2.0))
    h = net.input()
    for _ in range(6):
        h = net.dense(net.op("Mul", h, gain))
        h = net.op("Sub", h, net.op("ReduceMean", h, axes))
    net.finish(h)


@case
def sparse_initializer(net):
    """Every other weight is a sparse initializer."""
    h = net.input()
    for _ in range(3):
        name = net.fresh("sparse")
        where = np.sort(net.rng.choice(WIDTH * WIDTH, 340, replace=False))
        values = numpy_helper.from_array(net.normal(340, scale=0.3), name)
        indices = numpy_helper.from_array(where.astype(np.int64))
        net.graph.sparse_initializer.append(
            helper.make_sparse_tensor(values, indices, [WIDTH, WIDTH])
        )
        h = net.dense(net.dense(h), name)
    net.finish(h)


@case
def ir3_initializer_inputs(net):
    """IR version 3, where each initializer must also be a graph input."""
    net.ir_version, net.opsets[""] = 3, 8
    net.finish(net.input(), 6)
    for tensor in net.graph.initializer:
        net.declare(tensor.name, tensor.dims)


@case
def overridable_initializer(net):
    """Initializers that are inputs: the feeds override one and omit another."""
    gain = net.init(np.ones(WIDTH, np.float32), "gain")
    shift = net.init(net.normal(WIDTH), "shift")
    h = net.input()
    net.input(gain, net.normal(WIDTH), [WIDTH])
    net.declare(shift, [WIDTH])
    for _ in range(2):
        h = net.op("Add", net.op("Mul", net.stack(h, 2), gain), shift)
    net.finish(h, 2)


# Control flow and functions


@case
def if_outer_scope(net):
    """If branches read outer values that no top-level node lists as inputs."""
    x = net.input()
    early = net.dense(x)
    middle = net.stack(x, 3)
    left, right = net.weight(), net.weight()
    h = net.choose(
        net.input("flag", True, []),
        lambda g: g.op("Add", g.dense(middle, left), early),
        lambda g: g.op("Sub", g.dense(middle, right), x),
    )
    net.finish(h, 2)


@case
def nested_control_flow(net):
    """An If inside a Loop captures values from one and two scopes up."""
    x = net.input()
    flag = net.input("flag", False, [])
    early = net.dense(x)
    middle = net.stack(x, 3)
    outer = net.weight()

    def step(body, state):
        mixed = body.dense(state)
        return body.choose(
            flag,
            lambda g: g.op("Sub", mixed, x),
            lambda g: g.op("Add", g.dense(mixed, outer), early),
        )

    net.finish(net.repeat(3, middle, step), 2)


@case
def scan_body(net):
    """A Scan captures a weight and an activation; its state is used late."""
    x = net.input()
    start = net.op("ReduceMean", x, net.ints([0]), keepdims=0)
    drift = net.dense(start)
    rows = net.stack(x, 2)
    body = net.scope("body")
    state, row = body.declare("state", [WIDTH]), body.declare("row", [WIDTH])
    updated = body.dense(body.op("Sum", state, row, drift), net.weight())
    body.output(updated, [WIDTH])
    body.output(body.op("Identity", updated), [WIDTH])
    last, h = net.op("Scan", start, rows, out=2, body=body.graph, num_scan_inputs=1)
    net.finish(net.op("Add", net.stack(h, 2), last))


@case
def local_functions(net):
    """Every layer calls a function that calls one that calls a third."""
    net.function("Squash", ["a"], lambda g, a: g.op("Tanh", a))
    net.function(
        "Layer",
        ["a", "w"],
        lambda g, a, w: g.op("Squash", g.op("MatMul", a, w), domain=LOCAL),
    )
    net.function(
        "Block",
        ["a", "w"],
        lambda g, a, w: g.op("Add", a, g.op("Layer", a, w, domain=LOCAL)),
    )
    h = net.input()
    for _ in range(6):
        h = net.op("Block", h, net.weight(), domain=LOCAL)
    net.finish(h)


@case
def function_in_branch(net):
    """A local function is called only from inside an If branch."""
    net.function("Square", ["a"], lambda g, a: g.op("Mul", a, a))
    middle = net.stack(net.input(), 3)
    h = net.choose(
        net.input("flag", True, []),
        lambda g: g.op("Square", middle, domain=LOCAL),
        lambda g: g.op("Neg", middle),
    )
    net.finish(h, 3)


# Operators and element types


@case
def contrib_ops(net):
    """Runtime-specific operators that onnx cannot infer, and no value_info."""
    shape = ["batch", "length", WIDTH]
    h = net.input("x", net.normal(2, 5, WIDTH), shape)
    gamma = net.init(np.ones(WIDTH, np.float32))
    for _ in range(6):
        mixed = net.op("FusedMatMul", h, net.weight(), domain=MS, transB=1)
        mixed = net.op("BiasGelu", mixed, net.init(net.normal(WIDTH)), domain=MS)
        h = net.op("SkipLayerNormalization", mixed, h, gamma, domain=MS)
    net.finish(h, shape=shape)


def qdq_layers(net, zero, step, domain=""):
    """Add six MatMuls with per-channel int8 weights and Q/DQ activations."""
    grid = net.init(np.float32(step)), net.init(zero)
    weights = []
    for _ in range(6):
        values = net.matrix()
        scale = np.abs(values).max(axis=0) / 63
        stored = np.round(values / scale).astype(np.int8)
        params = map(net.init, (stored, scale, np.zeros(WIDTH, np.int8)))
        weights.append(net.op("DequantizeLinear", *params, axis=1, domain=domain))

    def snap(x):
        coarse = net.op("QuantizeLinear", x, *grid, domain=domain)
        return net.op("DequantizeLinear", coarse, *grid, domain=domain)

    h = snap(net.input())
    for weight in weights:
        h = snap(net.op("MatMul", h, weight))
    net.finish(h)


@case
def qdq_per_channel(net):
    """DQ-MatMul-Q groups, with every weight's DequantizeLinear listed first."""
    qdq_layers(net, np.uint8(128), 1 / 32)


@case
def qdq_contrib_int16(net):
    """16-bit Q/DQ from the contrib domain, so types change unseen by onnx."""
    net.opsets[""] = 17
    qdq_layers(net, np.uint16(32768), 1 / 4096, MS)


def nbits_matmul(net, x, cols=WIDTH, rows=WIDTH):
    """Add a MatMulNBits with random 4-bit weights."""
    blocks = rows // 16
    packed = net.rng.integers(0, 256, (cols, blocks, 8), dtype=np.uint8)
    scales = net.rng.uniform(0.03, 0.05, (cols, blocks)).astype(np.float32)
    attrs = {"K": rows, "N": cols, "bits": 4, "block_size": 16}
    return net.op("MatMulNBits", x, net.init(packed), net.init(scales), domain=MS, **attrs)


@case
def matmul_nbits(net):
    """Packed 4-bit weights in MatMulNBits, with no value_info."""
    h = net.input("x", net.normal(BATCH, 64), ["batch", 64])
    for _ in range(6):
        h = net.op("Tanh", nbits_matmul(net, h, 64, 64))
    net.finish(h, shape=["batch", 64])


@case
def fp16(net):
    """Half precision inside, single precision at both ends."""
    h = net.op("Cast", net.input(), to=TensorProto.FLOAT16)
    for _ in range(6):
        h = net.dense(h, net.weight(dtype=np.float16))
    net.finish(net.op("Cast", h, to=FLOAT))


@case
def sequence_value(net):
    """A sequence grows at every layer, so every cut carries it."""
    h = net.input()
    states = net.op("SequenceConstruct", h)
    for _ in range(6):
        h = net.dense(h)
        states = net.op("SequenceInsert", states, h)
    joined = net.op("ConcatFromSequence", states, axis=1)
    net.finish(joined, shape=["batch", 7 * WIDTH])


@case
def optional_value(net):
    """A full and an empty optional are made early and opened late."""
    x = net.input()
    full = net.op("Optional", net.op("Neg", x))
    empty = net.choose(
        net.input("flag", False, []),
        lambda g: g.op("Optional", x),
        lambda g: g.op("Optional", type=helper.make_tensor_type_proto(FLOAT, ROWS)),
    )
    for attribute in net.graph.node[-1].attribute:
        result = attribute.g.output[0].type
        result.CopyFrom(helper.make_optional_type_proto(result))
    h = net.op("Add", net.stack(x, 6), net.op("OptionalGetElement", full))
    net.finish(net.op("Where", net.op("OptionalHasElement", empty), x, h))


@case
def string_labels(net):
    """String input and output, and a string tensor that spans the model."""
    words = [f"mot{i}é" for i in range(WIDTH)]
    codes = list(range(WIDTH))
    text = net.input("text", [words[4], words[30], words[11]], ["batch"])
    prefix = net.op("StringConcat", text, net.init(np.array("→", object)))
    ids = net.op("LabelEncoder", text, domain=ML, keys_strings=words, values_int64s=codes)
    h = net.stack(net.op("Gather", net.init(net.normal(WIDTH, WIDTH)), ids), 5)
    best = net.op("ArgMax", h, axis=1, keepdims=0)
    label = net.op("LabelEncoder", best, domain=ML, keys_int64s=codes, values_strings=words)
    net.finish(h)
    net.op("StringConcat", prefix, label, out="label")
    net.output("label", ["batch"], TensorProto.STRING)


def stumps(net, x, count=512):
    """Add a forest of one-split trees that maps WIDTH values to WIDTH."""
    trees = np.arange(count)
    return net.op(
        "TreeEnsembleRegressor",
        x,
        domain=ML,
        n_targets=WIDTH,
        nodes_treeids=trees.repeat(3).tolist(),
        nodes_nodeids=[0, 1, 2] * count,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * count,
        nodes_featureids=net.rng.integers(0, WIDTH, 3 * count).tolist(),
        nodes_values=net.normal(3 * count, scale=0.5).tolist(),
        nodes_truenodeids=[1, 0, 0] * count,
        nodes_falsenodeids=[2, 0, 0] * count,
        target_treeids=trees.repeat(2).tolist(),
        target_nodeids=[1, 2] * count,
        target_ids=(trees % WIDTH).repeat(2).tolist(),
        target_weights=net.normal(2 * count, scale=0.25).tolist(),
    )


@case
def tree_ensemble_zipmap(net):
    """All weights are node attributes; the output is a sequence of maps."""
    h = net.input()
    for _ in range(4):
        h = stumps(net, h)
    scores = net.op("Softmax", h)
    net.op("ZipMap", scores, out="y", domain=ML, classlabels_int64s=range(WIDTH))
    row = helper.make_map_type_proto(INT64, helper.make_tensor_type_proto(FLOAT, []))
    net.graph.output.add(name="y", type=helper.make_sequence_type_proto(row))


@case
def empty_optional_names(net):
    """LSTM, Resize and Clip skip optional slots with empty names."""
    shape = ["length", "batch", WIDTH]
    h = net.input("x", net.normal(4, 2, WIDTH), shape)
    state = net.op("ReduceMean", h, net.ints([0]))
    for _ in range(4):
        w, r = (net.init(net.normal(1, 4 * WIDTH, WIDTH, scale=0.4)) for _ in "wr")
        outputs = ["", net.fresh("hidden"), ""]
        net.op("LSTM", h, w, r, "", "", state, out=outputs, hidden_size=WIDTH)
        state = net.op("Clip", outputs[1], "", net.init(np.float32(0.5)))
        h = net.op("Add", h, net.op("Resize", state, "", "", net.op("Shape", h)))
    net.finish(h, shape=shape)


# Untidy files


def shuffle_nodes(net):
    """Put the top-level nodes in a fixed random order."""
    place = {name: net.rng.random() for name in (n.name for n in net.graph.node)}
    net.graph.node.sort(key=lambda node: place[node.name])


@case
def unsorted_nodes(net):
    """Nodes are not in topological order."""
    early = net.dense(net.input())
    net.finish(net.op("Add", net.stack(early, 4), early), 1)
    shuffle_nodes(net)


@case
def unnamed_nodes(net):
    """No node has a name."""
    net.finish(net.input(), 6)
    for node in net.graph.node:
        node.ClearField("name")


@case
def stale_value_info(net):
    """value_info still says batch 1 and lists a value that is gone."""
    net.finish(net.input(), 6)
    names = [node.output[0] for node in net.graph.node[:-1]]
    for name in [*names, "removed_long_ago"]:
        stale = helper.make_tensor_value_info(name, FLOAT, [1, WIDTH])
        net.graph.value_info.append(stale)


@case
def unknown_rank(net):
    """A fed shape of any length hides the rank of every inner value."""
    x = net.input("x", net.normal(6, WIDTH))
    layout = net.input("layout", np.int64([2, 3, WIDTH]), ["rank"])
    h = net.stack(net.op("Reshape", x, layout), 6)
    net.finish(net.op("Reshape", h, net.ints([-1, WIDTH])))


@case
def odd_names(net):
    """Non-ASCII, slashed, very long and look-alike value names."""
    h = net.input("entrée/画像:0")
    names = ["/enc/层.0/out", "a/b", "a_b", "A_B", 'say "hi", x=1', "très" * 80]
    for name in names:
        h = net.dense(h, net.weight(name=f"onnx::{name}\\w"), out=name)
    net.output(net.op("Identity", h, out="/sortie/выход:0"))


# External data


@case
def external_one_file(net):
    """All weights live in one side file."""
    net.finish(net.input(), 6)
    net.externalize(net.graph.initializer, f"{net.name}.onnx_data")


@case
def external_per_tensor(net):
    """Each weight has its own file, with no offset or length given."""
    net.finish(net.input(), 6)
    for tensor in net.graph.initializer:
        net.externalize([tensor], f"{net.name}.{tensor.name}")
        del tensor.external_data[1:]


@case
def external_subfolder(net):
    """Weights are in two subfolders whose files share a base name."""
    net.finish(net.input(), 6)
    for parity, side in enumerate(("even", "odd")):
        location = f"{net.name}_data/{side}/weights.bin"
        net.externalize(net.graph.initializer[parity::2], location)


@case
def external_constant(net):
    """Half the weights are Constant attributes; all are stored outside."""
    h = net.input()
    for _ in range(3):
        h = net.dense(net.dense(h), net.constant(net.matrix()))
    net.finish(h)
    held = [n.attribute[0].t for n in net.graph.node if n.op_type == "Constant"]
    net.externalize([*held, *net.graph.initializer], f"{net.name}.onnx.data")


@case
def external_symlinked(net):
    """As in a model hub cache, model and data are links to hash-named blobs."""
    net.finish(net.input(), 6)
    net.externalize(net.graph.initializer, f"{net.name}.onnx_data")

    def link_to_blobs():
        blobs = net.folder / f"{net.name}_blobs"
        blobs.mkdir(exist_ok=True)
        for suffix in ("onnx", "onnx_data"):
            path = net.folder / f"{net.name}.{suffix}"
            blob = path.replace(blobs / hashlib.sha256(path.read_bytes()).hexdigest())
            link(path, blob.relative_to(net.folder))

    return link_to_blobs
