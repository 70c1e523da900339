"""Single nodes with drawn attributes and operands, for the operators that compute sizes.

Each recipe takes a `Draw`, and gives the node's operands and attributes. An operand that is a tuple
is the shape of a float input; an array is a constant. Many draws are invalid, and are skipped.
"""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

RECIPES = {}
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


class Draw(random.Random):
    opset = 21

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, least=1, most=4):
        return tuple(self.choice([1, 1, 2, 3, 4, 5, 6]) for _ in range(self.randint(least, most)))

    def image(self, rank=2, channels=2):
        return (self.randint(1, 2), channels, *self.ints(rank, 1, 12))

    def axis(self, shape):
        return self.randrange(-len(shape), len(shape))

    def axes(self, rank, least=1):
        chosen = self.sample(range(rank), self.randint(least, rank))
        return [axis - rank * self.randint(0, 1) for axis in chosen]

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.random() < 0.6}

    def window(self, rank, dilated=True):
        """The attributes that convolutions and pools share."""
        chosen = self.some(strides=self.ints(rank, 1, 4))
        chosen |= self.some(dilations=self.ints(rank, 1, 3)) if dilated else {}
        padding = self.choice(["NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])
        if padding == "NOTSET":
            return chosen | self.some(pads=self.ints(2 * rank, 0, 2))
        return chosen | {"auto_pad": padding}


def recipe(*op_types, opsets=(11, 13, 18, 21, 22), outputs=1):
    def register(make):
        RECIPES.update(dict.fromkeys(op_types, (make, opsets, outputs)))
        return make

    return register


def draw_model(op_type, seed):
    """Return a model of one node, and its feeds. Some axes of its inputs have names."""
    make, opsets, outputs = RECIPES[op_type]
    draw = Draw(f"{op_type} {seed}")
    draw.opset = draw.choice(opsets)
    operands, attributes = make(draw)
    count = attributes.pop("outputs", outputs)
    domain, _, op_type = op_type.rpartition(":")
    names = ["" if operand is None else f"in{k}" for k, operand in enumerate(operands)]
    results = [f"out{k}" for k in range(count)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], "g", [], map(helper.make_empty_tensor_value_info, results))
    feeds, named = {}, draw.choice([0, 0, 0.5])
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, tuple):
            feeds[name] = np.random.default_rng(seed).random(operand, np.float32)
            dims = [f"{name}_{k}" if draw.random() < named else n for k, n in enumerate(operand)]
            graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, dims))
        elif operand is not None:
            graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
    imports = {"": draw.opset, "com.microsoft": 1, "ai.onnx.ml": 3}
    opset_imports = [helper.make_opsetid(*each) for each in imports.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=opset_imports), feeds


def axes_operand(draw, axes, since):
    """Axes moved from an attribute to an input in the opset `since`."""
    if axes is None:
        return [], {}
    return ([np.int64(axes)], {}) if draw.opset >= since else ([], {"axes": axes} if axes else {})


@recipe("Conv", opsets=(10, 11, 22))
def conv(draw):
    rank = draw.randint(1, 2)
    return [draw.image(rank), (3, 2, *draw.ints(rank, 1, 4))], draw.window(rank)


@recipe("ConvTranspose", opsets=(10, 11, 22))
def conv_transpose(draw):
    rank = draw.randint(1, 2)
    attributes = draw.window(rank) | draw.some(output_padding=draw.ints(rank, 0, 1))
    if draw.random() < 0.2:
        attributes["output_shape"] = draw.choice([[], [1, 3]]) + draw.ints(rank, 4, 14)
    return [draw.image(rank), (2, 3, *draw.ints(rank, 1, 4))], attributes


@recipe("MaxPool", "AveragePool", "LpPool", opsets=(8, 10, 11, 12, 18, 19, 22))
def pool(draw):
    rank = draw.randint(1, 2)
    attributes = draw.window(rank, draw.random() < 0.4) | draw.some(ceil_mode=1)
    return [draw.image(rank)], attributes | {"kernel_shape": draw.ints(rank, 1, 4)}


@recipe("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(draw):
    return [draw.image(draw.randint(1, 3))], {}


def scales(draw):
    choices = [0.1, 0.25, 0.3, 1 / 3, 0.5, 0.6, 0.7, 0.9, 1, 1.1, 1.2, 1.3, 1.5, 5 / 3, 2, 2.3, 3]
    return [draw.choice(choices) for _ in range(2)]


@recipe("Resize", opsets=(10, 11, 13, 18, 19))
def resize(draw):
    image = (1, 2, *(draw.choice([3, 5, 6, 9, 10, 20, 30]) for _ in range(2)))
    if draw.opset == 10:
        return [image, np.float32([1, 1, *scales(draw)])], {}
    attributes = draw.some(axes=draw.choice([[2, 3], [3, 2], [-2, -1]])) if draw.opset >= 18 else {}
    kept, empty = 2 * ("axes" in attributes), np.float32([])
    roi = empty
    if draw.random() < 0.2:
        roi = np.float32([*[0, 0, 0.2, 0.1][kept:], *[1, 1, 0.7, 0.8][kept:]])
        attributes["coordinate_transformation_mode"] = "tf_crop_and_resize"
    if draw.random() < 0.5:
        return [image, roi, np.float32([1, 1, *scales(draw)][kept:])], attributes
    if kept:
        attributes |= draw.some(keep_aspect_ratio_policy=draw.choice(["not_larger", "not_smaller"]))
    sizes = np.int64([1, 2, *draw.ints(2, 1, 15)][kept:])
    return [image, roi, empty if draw.opset == 11 else None, sizes], attributes


@recipe("Upsample", opsets=(7, 9))
def upsample(draw):
    image, factors = (
        (1, 2, *draw.choices([3, 5, 10, 30], k=2)),
        [1.0, 1.0, *map(float, scales(draw))],
    )
    return ([image], {"scales": factors}) if draw.opset == 7 else ([image, np.float32(factors)], {})


@recipe("Slice", opsets=(9, 10, 11, 13))
def slice_(draw):
    shape = draw.shape()
    axes = draw.axes(len(shape))
    edges = [*range(-8, 9), INT32_MAX, -INT32_MAX, INT64_MAX, -INT64_MAX]
    starts, ends = (draw.choices(edges, k=len(axes)) for _ in range(2))
    if draw.opset == 9:
        return [shape], {"starts": starts, "ends": ends, "axes": axes}
    steps = draw.choices([1, 1, 2, 3, -1, -2, INT64_MAX], k=len(axes))
    return [shape, *map(np.int64, [starts, ends, axes, steps][: draw.randint(2, 4)])], {}


@recipe("Pad", opsets=(10, 11, 13, 18, 21))
def pad(draw):
    shape = draw.shape()
    mode = {"mode": draw.choice(["constant", "constant", "edge"])}
    if draw.opset == 10:
        return [shape], {"pads": draw.ints(2 * len(shape), 0, 2), **mode}
    if draw.opset >= 18 and draw.random() < 0.5:
        axes = draw.axes(len(shape))
        return [shape, np.int64(draw.ints(2 * len(axes), 0, 2)), None, np.int64(axes)], mode
    return [shape, np.int64(draw.ints(2 * len(shape), -1, 2))], {}


@recipe("Split")
def split(draw):
    shape, count = draw.shape(), draw.randint(1, 4)
    attributes = {"axis": draw.axis(shape), "outputs": count}
    if draw.random() < 0.5:
        return [shape], attributes | ({"num_outputs": count} if draw.opset >= 18 else {})
    edges = sorted(draw.ints(count - 1, 0, shape[attributes["axis"]]))
    sizes = np.diff([0, *edges, shape[attributes["axis"]]])
    return (
        ([shape, sizes], attributes)
        if draw.opset >= 13
        else ([shape], attributes | {"split": sizes.tolist()})
    )


@recipe("Squeeze")
def squeeze(draw):
    shape = draw.shape()
    operands, attributes = axes_operand(draw, draw.choice([None, draw.axes(len(shape), 0)]), 13)
    return [shape, *operands], attributes


@recipe("Unsqueeze")
def unsqueeze(draw):
    shape = draw.shape(0, 3)
    operands, attributes = axes_operand(draw, draw.axes(len(shape) + 2)[:2], 13)
    return [shape, *operands], attributes


@recipe(
    *(
        f"Reduce{kind}"
        for kind in [
            "L1",
            "L2",
            "LogSum",
            "LogSumExp",
            "Max",
            "Mean",
            "Min",
            "Prod",
            "Sum",
            "SumSquare",
        ]
    )
)
def reduce(draw):
    shape = draw.shape()
    shape = shape if draw.random() < 0.8 else (*shape[:-1], 0)
    axes = draw.choice([None, draw.axes(len(shape), 0), draw.axes(len(shape))])
    operands, attributes = axes_operand(draw, axes, draw.choice([13, 18]))
    attributes |= draw.some(noop_with_empty_axes=1) if draw.opset >= 18 else {}
    return [shape, *operands], attributes | draw.some(keepdims=0)


@recipe("ArgMax", "ArgMin")
def argmax(draw):
    shape = draw.shape()
    return [shape], draw.some(axis=draw.axis(shape), keepdims=0)


@recipe("Range")
def range_(draw):
    if draw.random() < 0.5:
        return [np.int64(n) for n in (*draw.ints(2, -9, 9), draw.choice([-3, -1, 1, 2]))], {}
    tenths = *draw.ints(2, -20, 20), draw.choice([-3, -1, 1, 2, 7])
    return [np.float32(n / 10) for n in tenths], {}


@recipe("Reshape")
def reshape(draw):
    shape = draw.shape()
    sizes = [*shape, 1] if draw.random() < 0.5 else [shape[0], int(np.prod(shape[1:]))]
    sizes[draw.randrange(len(sizes))] = draw.choice([0, -1])
    sizes[draw.randrange(len(sizes))] = draw.choice([0, -1, 1, 2])
    return [shape, np.int64(sizes)], {}


@recipe("Expand")
def expand(draw):
    shape = draw.shape(0)
    return [
        shape,
        np.int64([draw.choice([1, n, 3]) for n in (2, *shape)][draw.randint(0, 2) :]),
    ], {}


@recipe("ConstantOfShape")
def constant_of_shape(draw):
    return [np.int64(draw.ints(draw.randint(0, 3), 0, 3))], {}


@recipe("Tile")
def tile(draw):
    shape = draw.shape()
    return [shape, np.int64(draw.ints(len(shape), 0, 3))], {}


@recipe("Concat")
def concat(draw):
    shape = draw.shape()
    axis = draw.axis(shape) % len(shape)
    other = [draw.choice([n, n, n, n, 0, 2]) for n in shape]
    other[axis] = draw.randint(0, 3)
    return draw.sample([shape, tuple(other)], 2), {"axis": axis}


@recipe("Add", "Max", "Mean", "Pow", "PRelu", "Sum")
def broadcasting(draw):
    shape = draw.shape(0)
    other = tuple(draw.choice([1, n, n, 3, 0]) for n in (2, *shape))[draw.randint(0, 3) :]
    return draw.sample([shape, other], 2), {}


@recipe("MatMul")
def matmul(draw):
    left, right = draw.shape(0, 3), draw.shape(0, 1)
    return [(*left, 3), draw.choice([(3,), (*right, 3, 2)])], {}


@recipe("Gemm")
def gemm(draw):
    return [draw.shape(2, 2), draw.shape(2, 2)], draw.some(transA=1, transB=1)


@recipe("Einsum", opsets=(12,))
def einsum(draw):
    equation = draw.choice(
        [
            "ij,jk->ik",
            "ij,jk",
            "ba,ac",
            "...i,ij->...j",
            "...i,...i",
            "ij,ij->ij",
            "Ba,ac",
            "bij,bjk->bik",
            "...ij,...jk->...ik",
            "ii,i",
            "ij,kj->",
        ]
    )
    terms = equation.split("->")[0].split(",")
    ranks = [len(term.replace("...", "x" * draw.randint(0, 2))) for term in terms]
    return [tuple(draw.choices([1, 3, 3], k=rank)) for rank in ranks], {"equation": equation}


@recipe("Flatten")
def flatten(draw):
    shape = draw.shape()
    return [shape], draw.some(axis=draw.randint(-len(shape), len(shape)))


@recipe("Transpose")
def transpose(draw):
    shape = draw.shape()
    return [shape], draw.some(perm=draw.sample(range(len(shape)), len(shape)))


@recipe("Gather", "GatherElements")
def gather(draw):
    shape = draw.shape()
    return [shape, np.zeros(draw.shape(0), np.int64)], draw.some(axis=draw.axis(shape))


@recipe("GatherND", opsets=(12, 13))
def gather_nd(draw):
    shape = draw.shape(2)
    indices = np.zeros((shape[0], *draw.shape(0, 1), draw.randint(1, 2)), np.int64)
    return [shape, indices], draw.some(batch_dims=1)


@recipe("Shape")
def shape_(draw):
    return [draw.shape(0)], draw.some(start=draw.randint(-5, 5), end=draw.randint(-5, 5))


@recipe("TopK", outputs=2)
def top_k(draw):
    shape = draw.shape()
    return [shape, np.int64([draw.randint(0, 3)])], draw.some(axis=draw.axis(shape))


@recipe("OneHot")
def one_hot(draw):
    shape = draw.shape(0, 3)
    depth = draw.choice([np.int64(3), np.int64([4]), np.float32(2.7)])
    return [np.zeros(shape, np.int64), depth, np.float32([0, 1])], draw.some(
        axis=draw.axis((*shape, 1))
    )


@recipe("DepthToSpace", "SpaceToDepth")
def blocks(draw):
    return [(1, *draw.choices([4, 6, 9, 36], k=3))], {"blocksize": draw.randint(1, 3)}


@recipe("LSTM", "GRU", "RNN", outputs=2)
def recurrent(draw):
    both, gates = draw.randint(1, 2), draw.choice([1, 3, 4])
    weights = [(both, gates * 2, 3), (both, gates * 2, 2)]
    direction = "bidirectional" if both == 2 else draw.choice(["forward", "reverse"])
    return [(*draw.shape(2, 2), 3), *weights], {"hidden_size": 2, "direction": direction}


@recipe("STFT", opsets=(17,))
def stft(draw):
    signal, length = (2, draw.randint(8, 20), *draw.choice([(), (1,), (2,)])), draw.randint(2, 8)
    operands = [signal, np.int64(draw.randint(1, 4)), draw.choice([None, (length,)])]
    return [*operands, np.int64(length)], draw.some(onesided=draw.randint(0, 1))


@recipe("MaxUnpool")
def max_unpool(draw):
    image = draw.image()
    attributes = draw.some(strides=draw.ints(2, 1, 3), pads=draw.ints(4, 0, 1))
    sizes = draw.choice([[], [np.int64([*image[:2], 40, 41])]])
    return [image, np.zeros(image, np.int64), *sizes], attributes | {"kernel_shape": [2, 3]}


@recipe("GridSample", opsets=(16, 20, 22))
def grid_sample(draw):
    image = draw.image()
    return [image, (image[0], *draw.shape(2, 2), 2)], {}


@recipe("Compress")
def compress(draw):
    shape = draw.shape()
    return [shape, np.array([True, False][: draw.randint(1, 2)])], draw.some(axis=draw.axis(shape))


@recipe("ScatterElements")
def scatter_elements(draw):
    shape = draw.shape()
    updates = tuple(draw.randint(1, size) for size in shape)
    return [shape, np.zeros(updates, np.int64), updates], draw.some(axis=draw.axis(shape))


@recipe("ScatterND")
def scatter_nd(draw):
    shape, count = draw.shape(), draw.randint(1, 3)
    depth = draw.randint(1, len(shape))
    return [shape, np.zeros((count, depth), np.int64), (count, *shape[depth:])], {}


@recipe("DequantizeLinear", opsets=(13, 19, 21))
def dequantize(draw):
    shape = draw.shape()
    axis = draw.axis(shape)
    scale = np.ones(draw.choice([(), shape[axis]]), np.float32)
    return [np.ones(shape, np.int8), scale], {"axis": axis}


@recipe("MeanVarianceNormalization", opsets=(9, 13))
def mean_variance(draw):
    return [draw.image()], draw.some(axes=sorted(draw.sample(range(4), draw.randint(1, 3))))


@recipe("RoiAlign", opsets=(10, 16))
def roi_align(draw):
    count = draw.randint(1, 3)
    sizes = draw.some(output_height=draw.randint(1, 4), output_width=draw.randint(1, 4))
    return [draw.image(), (count, 4), np.zeros(count, np.int64)], sizes


@recipe("RandomNormalLike", "RandomUniformLike", "Bernoulli", opsets=(15, 21))
def random_like(draw):
    return [draw.shape(0)], {}


@recipe("RandomNormal", "RandomUniform", opsets=(13, 21))
def random_of_a_shape(draw):
    return [], {"shape": draw.shape()}


@recipe("Multinomial", opsets=(13, 21))
def multinomial(draw):
    return [draw.shape(2, 2)], draw.some(sample_size=draw.randint(1, 4))


@recipe("NonZero", "Softmax", "Dropout", "Size")
def any_shape(draw):
    return [draw.shape(0)], {}


@recipe("LayerNormalization", opsets=(17,), outputs=3)
def layer_normalization(draw):
    shape = draw.shape()
    axis = draw.axis(shape)
    return [shape, shape[axis:]], {"axis": axis}


@recipe(*(f"com.microsoft:{name}" for name in ("Gelu", "FastGelu", "QuickGelu")))
def activation(draw):
    return [draw.shape()], {}


@recipe("com.microsoft:BiasGelu", "SimplifiedLayerNormalization")
def with_a_vector(draw):
    shape = draw.shape()
    return [shape, shape[-1:]], {}


@recipe("com.microsoft:SkipLayerNormalization", "com.microsoft:SkipSimplifiedLayerNormalization")
def skip_normalization(draw):
    shape = draw.shape(2, 3)
    return [shape, draw.choice([shape, shape[-2:]]), shape[-1:]], {"epsilon": 1e-5}


@recipe("com.microsoft:MatMulNBits")
def matmul_nbits(draw):
    attributes = {"K": 16, "N": 3, "bits": 4, "block_size": 16}
    return [(*draw.shape(0, 3), 16), np.zeros((3, 1, 8), np.uint8), (3,)], attributes


@recipe("ai.onnx.ml:ArrayFeatureExtractor")
def feature_extractor(draw):
    return [draw.shape(), np.zeros(draw.shape(1, 2), np.int64)], {}


@recipe("ai.onnx.ml:Scaler")
def scaler(draw):
    return [draw.shape(1, 2)], {"offset": [0.0], "scale": [2.0]}


@recipe("ai.onnx.ml:Normalizer", "ai.onnx.ml:Binarizer")
def normalizer(draw):
    return [draw.shape(1, 2)], {}


@recipe("ai.onnx.ml:LinearRegressor")
def linear_regressor(draw):
    return [(*draw.shape(0, 1), 2)], {"coefficients": [1.0, 2.0], "intercepts": [0.0]}


@recipe("ai.onnx.ml:LinearClassifier", outputs=2)
def linear_classifier(draw):
    rows = draw.randint(1, 3)
    attributes = {"coefficients": [1.0, 2.0] * rows, "intercepts": [0.0] * rows}
    return [(*draw.shape(0, 1), 2)], attributes | {"classlabels_ints": [0, 1, 2][: max(rows, 2)]}


@recipe("Attention", opsets=(23, 24), outputs=3)
def attention(draw):
    rows, new, keys, past = draw.ints(4, 1, 4)
    cache = (rows, 1, past, 4)
    if draw.random() < 0.5:
        operands, attributes = [(rows, 2, new, 4), *[(rows, 1, keys, 4)] * 2], {}
    else:
        operands = [(rows, new, 8), *[(rows, keys, 4)] * 2]
        attributes = {"q_num_heads": 2, "kv_num_heads": 1}
    if draw.random() < 0.5:
        return [*operands, None, cache, cache], attributes | {"outputs": draw.randint(3, 4)}
    return operands, attributes | {"outputs": 1}


@recipe("DFT", opsets=(17, 20))
def dft(draw):
    shape, axis = (*draw.shape(2, 3), draw.randint(1, 2)), draw.choice([1, -2])
    length = draw.choice([None, np.int64(draw.randint(1, 8))])
    attributes = draw.some(inverse=1, onesided=1)
    if draw.opset < 20:
        return [shape, length], attributes | {"axis": axis}
    return [shape, length, np.int64(axis)], attributes


@recipe("MaxRoiPool", opsets=(13, 22))
def max_roi_pool(draw):
    return [draw.image(), (draw.randint(1, 3), 5)], {"pooled_shape": draw.ints(2, 1, 3)}


@recipe("ai.onnx.ml:Imputer")
def imputer(draw):
    return [draw.shape(1, 2)], {"imputed_value_floats": [0.0]}


@recipe("ai.onnx.ml:OneHotEncoder")
def one_hot_encoder(draw):
    return [draw.shape(1, 2)], {"cats_int64s": list(range(draw.randint(1, 3)))}


@recipe("ai.onnx.ml:CategoryMapper")
def category_mapper(draw):
    return [np.zeros(draw.shape(1, 2), np.int64)], {"cats_int64s": [0], "cats_strings": ["a"]}


@recipe("ai.onnx.ml:FeatureVectorizer")
def feature_vectorizer(draw):
    rows, widths = draw.randint(1, 3), draw.ints(2, 1, 3)
    return [(rows, width) for width in widths], {"inputdimensions": draw.ints(2, 1, 3)}


@recipe("ai.onnx.ml:SVMRegressor")
def svm_regressor(draw):
    return [(*draw.shape(0, 1), 2)], {
        "coefficients": [1.0, 2.0],
        "rho": [0.0],
        "kernel_params": [0.0] * 3,
    }


@recipe("ai.onnx.ml:SVMClassifier", outputs=2)
def svm_classifier(draw):
    count = draw.randint(2, 3)
    attributes = {"coefficients": [1.0, 2.0] * count, "rho": [0.0], "kernel_params": [0.0] * 3}
    return [(*draw.shape(0, 1), 2)], attributes | {"classlabels_ints": list(range(count))}


def one_leaf(kind):
    numbers = ("falsenodeids", "featureids", "nodeids", "treeids", "truenodeids")
    nodes = {f"nodes_{name}": [0] for name in numbers} | {
        "nodes_modes": ["LEAF"],
        "nodes_values": [0.0],
    }
    return (
        nodes
        | {f"{kind}_{name}": [0] for name in ("ids", "nodeids", "treeids")}
        | {f"{kind}_weights": [1.0]}
    )


@recipe("ai.onnx.ml:TreeEnsembleRegressor")
def tree_regressor(draw):
    return [draw.shape(1, 2)], one_leaf("target") | {"n_targets": draw.randint(1, 3)}


@recipe("ai.onnx.ml:TreeEnsembleClassifier", outputs=2)
def tree_classifier(draw):
    labels = list(range(draw.randint(2, 4)))
    return [draw.shape(1, 2)], one_leaf("class") | {"classlabels_int64s": labels}
