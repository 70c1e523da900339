"""Small decoders drawn from a seed, with their feeds and a plain loop that drives them.

Names say nothing or mislead, axes come in any order, and sizes are so small that they coincide.
"""

import random
from dataclasses import dataclass

import numpy as np

from ..support import parse, session

WORDS = 11
_NAMES = [
    *("a", "b", "x", "input_ids", "attention_mask", "mask", "position_ids", "valid", "style"),
    *("seq_lengths", "offset", "state", "cache", "tokens", "padding", "embeds", "n", "encoder"),
]
_USUAL_NAMES = {"ids": "input_ids", "mask": "attention_mask", "places": "position_ids"}
_AXIS_NAMES = {
    "usual": ["batch", "seq", "past", "total", "total", "source"],
    "opaque": ["d0", "d1", "d2", "d3", "d4", "d5"],
    "shared": ["batch", "seq", "past", "seq", "?", "source"],
    "none": ["?"] * 6,
}
"""For the Batch, the Step's tokens, the Past, the mask's Total, the Grown cache and the Memory."""


@dataclass(frozen=True)
class Design:
    """What sets one decoder apart. An axis order is spelled with a letter for each axis."""

    heads: int
    head_size: int
    source_length: int
    tokens: str
    cache_order: str
    cache: str
    mask: str
    positions: str
    side: str
    causal: bool
    quantised: bool
    has_state: bool
    output: str
    axis_names: str
    usual_names: bool

    @classmethod
    def drawn(cls, draw):
        return cls(
            heads=draw.choice([1, 2, 3]),
            head_size=draw.choice([2, 3, 4]),
            source_length=draw.choice([1, 2, 3, 5]),
            tokens=draw.choice(["BS", "BS", "SB", "BSW"]),
            cache_order=draw.choice(["BHPD", "BHPD", "".join(draw.sample("BHPD", 4))]),
            cache=draw.choice(["growing"] * 4 + ["new rows", "trimmed"]),
            mask=draw.choice(["none", "integers", "integers", "bools", "additive"]),
            positions=draw.choice(["none", "ids", "ids", "offset", "from the cache"]),
            side=draw.choice(["none", "none", "style", "bias", "source", "lengths", "keep"]),
            causal=draw.random() < 0.85,
            quantised=draw.random() < 0.08,
            has_state=draw.random() < 0.15,
            output=draw.choice(["BSV"] * 4 + ["SBV", "BVS", "last", "pooled", "centred"]),
            axis_names=draw.choice(["usual", "usual", "opaque", "shared", "none"]),
            usual_names=draw.random() < 0.3,
        )


class RandomDecoder:
    def __init__(self, seed, design=None):
        draw = random.Random(seed)
        self.design = design or Design.drawn(draw)
        self.width = self.design.heads * self.design.head_size
        self._inputs, self._outputs, self._lines, self._weights = {}, {}, [], {}
        self._spare_names = draw.sample(_NAMES, len(_NAMES))
        self.names, self.carried = {}, {}
        hidden = self._embed()
        self._mask()
        for layer in range(2):
            hidden = self._attend(layer, hidden)
        self._head(self._add_state(hidden) if self.design.has_state else hidden)
        ports = [draw.sample(list(p.values()), len(p)) for p in (self._inputs, self._outputs)]
        inputs, outputs = map(", ".join, ports)
        body = "\n".join(self._lines)
        self.model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **self._weights)
        self._whole = session(self.model, threads=1)

    def feeds(self, ids, past, padding=0):
        """Return a step's feeds but the caches. `padding` hides the first row's first tokens."""
        design, (rows, new) = self.design, ids.shape
        table = np.random.default_rng(1).standard_normal((WORDS + 64, self.width), np.float32)
        shown = np.ones((rows, self._kept(past) + new), bool)
        shown[0, :padding] = False
        columns = np.arange(shown.shape[1])
        grid = shown[:, None, None] & (columns <= columns[-new:, None])
        source = table[: rows * design.source_length].reshape(rows, -1, self.width)
        values = {
            "ids": {"BS": ids, "SB": ids.T, "BSW": table[ids]}[design.tokens],
            "mask": {
                "bools": shown,
                "additive": np.where(grid, 0, -1e4).astype(np.float32),
            }.get(design.mask, shown.astype(np.int64)),
            "places": np.tile(past + np.arange(new), (rows, 1)),
            "offset": np.array(past),
            "style": table[-rows:],
            "bias": table[20],
            "source": source,
            "lengths": np.where(np.arange(rows) < (0 if past else padding), 1, new),
            "keep": np.array([min(2, new)]),
        }
        fed = self.names.keys() & values.keys()
        return {self.names[key]: np.array(values[key], order="C") for key in fed}

    @property
    def states(self):
        """Nothing shows what feeds a running sum with no telling name, so a caller must say."""
        name = None if self.design.usual_names else self.names.get("sum")
        return {name: self.carried[name]} if name else None

    def empty_caches(self, rows):
        design = self.design
        sizes = {"B": rows, "H": design.heads, "P": 0, "D": design.head_size}
        shapes = {name: [sizes[axis] for axis in design.cache_order] for name in self.carried}
        if design.has_state:
            shapes[self.names["sum"]] = [rows, 1, self.width]
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def step(self, feeds, caches):
        """Return the whole model's `y`, and the caches for the next step."""
        y, *made = self._whole.run(["y", *self.carried.values()], feeds | caches)
        after = dict(zip(self.carried, made, strict=True))
        for name in after if self.design.cache == "new rows" else ():
            if name != self.names.get("sum"):
                both = [caches[name], after[name]]
                after[name] = np.concatenate(both, self.design.cache_order.index("P"))
        return y, after

    def _kept(self, past):
        return min(past, 6) if self.design.cache == "trimmed" else past

    def _declared(self, element, axes, name):
        design = self.design
        sizes = {"H": design.heads, "D": design.head_size, "W": self.width, "V": WORDS}
        sizes |= zip("BSPTGM", _AXIS_NAMES[design.axis_names], strict=True)
        dims = ",".join(str(sizes.get(axis, axis)) for axis in axes)
        return f"{element}[{dims}] {name}" if axes else f"{element} {name}"

    def _input(self, key, element, axes, name=None):
        if name is None:
            name = (
                _USUAL_NAMES.get(key, key) if self.design.usual_names else self._spare_names.pop()
            )
        self.names[key], self._inputs[key] = name, self._declared(element, axes, name)
        return name

    def _carry(self, key, axes, axes_after):
        usual = self.design.usual_names
        name = self._input(key, "float", axes, f"past_{key}" if usual else f"in{len(self.carried)}")
        self.carried[name] = output = f"present_{key}" if usual else f"out{9 - len(self.carried)}"
        self._outputs[key] = self._declared("float", axes_after, output)
        return name, output

    def _op(self, operator, *operands, out=None):
        """A tuple stands for a random weight of that shape, and a list or a number for itself."""
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                names.append(f"w{len(self._weights)}")
                element = np.float32 if isinstance(operand, float) else np.int64
                self._weights[names[-1]] = operand if type(operand) is tuple else element(operand)
            else:
                names.append(operand)
        out = out or f"v{len(self._lines)}"
        self._lines.append(f"{out} = {operator}({', '.join(names)})")
        return out

    def _transposed(self, value, before, after, out=None):
        order = [before.index(axis) for axis in after]
        return self._op(f"Transpose<perm={order}>", value, out=out)

    def _length(self, value, axis):
        return self._op("Gather", self._op("Shape", value), axis)

    def _embed(self):
        design, op = self.design, self._op
        if design.tokens == "BSW":
            hidden = self._input("ids", "float", "BSW")
        else:
            ids = self._input("ids", "int64", design.tokens)
            hidden = op("Gather", (WORDS, self.width), self._transposed(ids, design.tokens, "BS"))
        order = design.cache_order
        after = order.replace("P", "S" if design.cache == "new rows" else "G")
        self._caches = [self._carry(f"{kind}{k}", order, after) for k in range(2) for kind in "kv"]
        self._past = self._length(self._caches[0][0], order.index("P"))
        self._new = self._length(hidden, 1)
        if design.positions == "ids":
            places = self._input("places", "int64", "BS")
        elif design.positions != "none":
            first = self._past
            if design.positions == "offset":
                first = self._input("offset", "int64", "")
            places = op("Range", first, op("Add", first, self._new), 1)
        if design.positions != "none":
            angles = op("Mul", op("Unsqueeze", op("Cast<to=1>", places), [-1]), (self.width,))
            hidden = op("Add", hidden, op("Sin", angles))
        return self._add_side_input(hidden)

    def _add_side_input(self, hidden):
        op = self._op
        match self.design.side:
            case "style":
                return op("Add", hidden, op("Unsqueeze", self._input("style", "float", "BW"), [1]))
            case "bias":
                return op("Add", hidden, self._input("bias", "float", "W"))
            case "source":
                source = self._input("source", "float", "BMW")
                scores = op("MatMul", hidden, self._transposed(source, "BMW", "BWM"))
                return op("Add", hidden, op("MatMul", op("Softmax", scores), source))
            case "lengths":
                lengths = op("Unsqueeze", self._input("lengths", "int64", "B"), [1])
                valid = op("Cast<to=1>", op("Less", op("Range", 0, self._new, 1), lengths))
                return op("Mul", hidden, op("Unsqueeze", valid, [2]))
        return hidden

    def _mask(self):
        design, op, self._biases = self.design, self._op, []
        if design.mask == "additive":
            self._biases.append(self._input("mask", "float", "B1ST"))
            return
        if design.mask != "none":
            mask = self._input("mask", "bool" if design.mask == "bools" else "int64", "BT")
            hidden = op("Sub", 1.0, op("Cast<to=1>", op("Unsqueeze", mask, [1, 2])))
            self._biases.append(op("Mul", hidden, -1e4))
        if design.causal:
            total = op("Add", self._past, self._new)
            rows = op("Unsqueeze", op("Range", self._past, total, 1), [1])
            later = op("Greater", op("Range", 0, total, 1), rows)
            self._biases.append(op("Where", later, -2e4, 0.0))

    def _attend(self, layer, hidden):
        design, op, order = self.design, self._op, self.design.cache_order
        if design.quantised and not layer:
            op("DynamicQuantizeLinear", hidden, out="steps, scale, zero")
            hidden = op("DequantizeLinear", "steps", "scale", "zero")

        def heads(axes, out=None):
            flat = op("MatMul", hidden, (self.width, self.width))
            split = op("Reshape", op("Mul", flat, 3.0), [0, 0, design.heads, design.head_size])
            return self._transposed(split, "BPHD", axes, out)

        extended, along = [], order.index("P")
        for past, present in self._caches[2 * layer : 2 * layer + 2]:
            new = heads(order, present if design.cache == "new rows" else None)
            out = present if design.cache == "growing" else None
            extended.append(op(f"Concat<axis={along}>", past, new, out=out))
            if design.cache == "trimmed":
                op("Slice", extended[-1], [-6], [1 << 30], [along], out=present)
        scores = op("MatMul", heads("BHPD"), self._transposed(extended[0], order, "BHDP"))
        for bias in self._biases:
            scores = op("Add", scores, bias)
        mixed = op("MatMul", op("Softmax", scores), self._transposed(extended[1], order, "BHPD"))
        joined = op("Reshape", self._transposed(mixed, "BHPD", "BPHD"), [0, 0, self.width])
        return op("Add", hidden, joined)

    def _add_state(self, hidden):
        """A running sum over the tokens."""
        before, after = self._carry("sum", "B1W", "B1W")
        sums = self._op("Add", self._op("CumSum", hidden, 1), before)
        self._op("Slice", sums, [-1], [1 << 30], [1], out=after)
        return self._op("Add", hidden, self._op("Tanh", sums))

    def _head(self, hidden):
        op, kind = self._op, self.design.output
        if self.design.side == "keep":
            first = op("Neg", self._input("keep", "int64", "1"))
            hidden = op("Slice", hidden, first, [1 << 30], [1])
        logits = op("MatMul", hidden, (self.width, WORDS))
        if kind == "last":
            op("Gather<axis=1>", logits, -1, out="y")
        elif kind == "pooled":
            op("ReduceMean<keepdims=0>", logits, [1], out="y")
        elif kind == "centred":
            op("Sub", logits, op("ReduceMean", logits, [0]), out="y")
        else:
            self._transposed(logits, "BSV", kind, out="y")
        axes = {"last": "BV", "pooled": "BV", "centred": "BSV"}.get(kind, kind)
        self._outputs["y"] = self._declared(
            "float", axes.replace("S", "?") if self.design.side == "keep" else axes, "y"
        )
