"""A sound decoder into which a seed splices random operators, masks, tables and thresholds.

Some splices leave rows and tokens independent. Others do so only for short texts or small batches,
which is what a trial cannot see.
"""

import random

import numpy as np

from ..support import parse

WORDS, WIDTH, LONGEST = 30, 8, 120
_END = [2**63 - 1]


class SplicedDecoder:
    """Two layers of attention, with a mask, positions, a side input and growing caches."""

    def __init__(self, seed):
        self.draw, self.random = random.Random(seed), np.random.default_rng(seed)
        self._lines, self._weights, op = [], {}, self._op
        places = ["hidden", "hidden", "mask", "mask", "scores", "keys", "cache", "output"]
        self._spliced = self.draw.sample(places, self.draw.choice([1, 1, 2, 3]))
        self.rows, self.new = (self._size("input_ids", axis) for axis in range(2))
        self.past = self._size(self.draw.choice(["past_0", "past_1"]), 1)
        self.total = self.draw.choice(
            [self._size("attention_mask", 1), op("Add", self.past, self.new)]
        )
        self.key, self.own = op("Range", 0, self.total, 1), op("Range", self.past, self.total, 1)
        self.query = op("Unsqueeze", self.own, [1])
        hidden = op("Add", op("Gather", (WORDS, WIDTH), "input_ids"), op("Unsqueeze", "voice", [1]))
        hidden = op("Add", hidden, op("Gather", (LONGEST, WIDTH), "position_ids"))
        shown = self._mask()
        for layer in range(2):
            hidden = self._attend(layer, self._maybe("hidden", self._splice, hidden), shown)
        op("MatMul", self._maybe("output", self._splice, hidden), (WIDTH, WORDS), out="logits")
        self.text = "\n".join(self._lines)
        self.model = parse(
            f"""g (int64[batch,seq] input_ids, int64[batch,total] attention_mask,
                int64[batch,seq] position_ids, float[batch,8] voice,
                float[batch,past,8] past_0, float[batch,past,8] past_1)
                => (float[batch,seq,{WORDS}] logits, float[batch,total,8] present_0,
                float[batch,total,8] present_1) {{ {self.text} }}""",
            **self._weights,
        )

    def _maybe(self, place, change, value):
        if place not in self._spliced:
            return value
        self._spliced.remove(place)
        return change(value)

    def _op(self, operator, *operands, out=None):
        """A tuple stands for a random weight of that shape, and a list or a number for itself."""
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                if type(operand) is tuple:
                    operand = np.float32(self.random.standard_normal(operand) / 2)
                elif not isinstance(operand, np.ndarray):
                    operand = (np.float32 if isinstance(operand, float) else np.int64)(operand)
                self._weights[name := f"w{len(self._weights)}"] = operand
            names.append(operand if isinstance(operand, str) else name)
        out = out or f"v{len(self._lines)}"
        self._lines.append(f"{out} = {operator}({', '.join(names)})")
        return out

    def _one_of(self, *makers):
        return self.draw.choice(makers)()

    def _size(self, value, axis):
        return self._op("Gather", self._op("Shape", value), axis)

    def _float(self, value):
        return self._op("Cast<to=1>", value)

    def _list(self, *sizes):
        each = [self._op("Unsqueeze", size, [0]) for size in sizes]
        return self._op("Concat<axis=0>", *each)

    def _threshold(self):
        return self.draw.choice([2, 4, 7, 12, 16, 25, 40, 64])

    def _count(self):
        """Return some whole numbers that broadcast to the rows and the new tokens."""
        op, mask = self._op, "attention_mask"
        counts = self._one_of(
            *[lambda: "position_ids"] * 3,
            lambda: "input_ids",
            lambda: self.own,
            lambda: op("Range", 0, self.new, 1),
            lambda: op("Unsqueeze", op("Range", 0, self.rows, 1), [1]),
            lambda: self.draw.choice([self.rows, self.new, self.past, self.total]),
            lambda: op("ReduceSum", mask, [1]),
            lambda: op("ReduceMax", "position_ids", self.draw.choice([[0], [1], [0, 1]])),
            lambda: op("Slice", op("CumSum", mask, 1), self._list(self.past), _END, [1]),
            lambda: op("Slice", op("CumSum", mask, 1), [0], self._list(self.new), [1]),
            lambda: op("Sub", self.own, "position_ids"),
        )
        limit = self._threshold()
        return self._one_of(
            lambda: counts,
            lambda: op(self.draw.choice(["Max", "Min", "Div", "Mod"]), counts, limit),
            lambda: op("Clip", counts, limit, 2 * limit),
            lambda: op(
                "Cast<to=7>", op(self.draw.choice(["Greater", "Less", "Equal"]), counts, limit)
            ),
            lambda: op("Cast<to=7>", op("Max", op("Div", self._float(counts), float(limit)), 1.0)),
        )

    def _signal(self):
        """Return floats that broadcast to the hidden state."""
        op, table = self._op, (2 * LONGEST + 10, WIDTH)
        if self.draw.random() < 0.3:  # a table whose first rows are all alike
            table = np.float32(np.arange(table[0]) > self._threshold())[:, None]
        start, stop = self._one_of(
            lambda: (self.past, self.total),
            lambda: (0, self.new),
            lambda: (op("Neg", self.new), _END[0]),
        )
        return self._one_of(
            *[lambda: op("Sin", op("Unsqueeze", self._float(self._count()), [-1]))] * 2,
            lambda: op("Gather", table, op("Abs", self._count())),
            lambda: op("Slice", table, self._list(start), self._list(stop)),
        )

    def _along(self, x, axis):
        op, limit = self._op, self._threshold()
        return self._one_of(
            lambda: op("Add", x, op(self.draw.choice(["ReduceMean", "ReduceMax"]), x, [axis])),
            lambda: op(f"CumSum<reverse={self.draw.randint(0, 1)}>", op("Mul", x, 0.2), axis),
            lambda: op(f"Softmax<axis={axis}>", x),
            lambda: op(f"LpNormalization<axis={axis}>", x),
            lambda: op("Add", x, op(f"Gather<axis={axis}>", x, self.draw.choice([[0], [-1]]))),
            lambda: op("Add", x, op("ReduceSum", op("Slice", x, [limit], _END, [axis]), [axis])),
            lambda: op("Slice", x, [-1], [-_END[0]], [axis], [-1]),
            lambda: op("Slice", op("Pad", x, [limit, 0], "", [axis]), [0], [-limit], [axis]),
            lambda: op(
                "Add", x, op("Slice", op("Pad", x, [limit, 0], "", [axis]), [0], [-limit], [axis])
            ),
            lambda: op(
                "Where",
                op("Less", op("CumSum", self._float(op("Greater", x, 0.0)), axis), float(limit)),
                x,
                0.0,
            ),
            lambda: op("Add", x, op("Mul", self._float(op(f"ArgMax<axis={axis}>", x)), 0.1)),
            lambda: op(
                "Where",
                op("Greater", op("ReduceSum", op("Abs", x), [axis]), float(limit)),
                op("Neg", x),
                x,
            ),
        )

    def _splice(self, x):
        op, axis = self._op, self.draw.choice([0, 1, 2, 2])
        first, second = self.draw.choice([(self.rows, self.new), (self.new, self.rows)])

        def flattened():
            rows = op("Reshape", x, [-1, WIDTH])
            return op("Reshape", self._along(rows, min(axis, 1)), self._list(self.rows, -1, WIDTH))

        def regrouped():
            swapped = op("Transpose<perm=[1,0,2]>", x)
            again = op("Reshape", op("Tanh", swapped), self._list(second, first, WIDTH))
            return op("Transpose<perm=[1,0,2]>", again) if first == self.rows else again

        def convolved():
            width, gap = self.draw.choice([1, 2]), self._threshold()
            settings = f"dilations=[{gap}], pads=[{(width - 1) * gap},0]"
            made = op(f"Conv<{settings}>", op("Transpose<perm=[0,2,1]>", x), (WIDTH, WIDTH, width))
            return op("Transpose<perm=[0,2,1]>", made)

        return self._one_of(
            *[lambda: op(self.draw.choice(["Add", "Mul"]), x, self._signal())] * 5,
            *[lambda: self._along(x, axis)] * 4,
            lambda: op(
                self.draw.choice(["Tanh", "Relu", "Erf", "Gelu"]), op("MatMul", x, (WIDTH, WIDTH))
            ),
            lambda: op("Add", x, op("Gather", "voice", self.draw.choice([0, -1]))),
            flattened,
            regrouped,
            convolved,
        )

    def _square_table(self):
        query, key = np.ogrid[:LONGEST, :LONGEST]
        limit = self._threshold()
        return self._one_of(
            lambda: key <= query,
            lambda: (key <= query) & (query - key < limit),
            lambda: (key <= query) & (query // limit == key // limit),
            lambda: (key <= query) | ((query > limit) & (key == query + 1)),
            lambda: (key <= query) & ((query - key < 3) | (key < limit)),
        )

    def _from_table(self, table):
        first = self.draw.choice([self.past] * 3 + [0])
        stop = self.total if first else self.new
        return self._op("Slice", table, self._list(first, 0), self._list(stop, self.total))

    def _mask(self):
        op, limit = self._op, self._threshold()
        real = op("Unsqueeze", op("Cast<to=9>", "attention_mask"), [1])
        causal = op("LessOrEqual", self.key, self.query)
        if "mask" not in self._spliced:
            return op("And", causal, real)
        query = self.draw.choice([self.query] * 3 + [op("Unsqueeze", "position_ids", [2])])
        gap, grid = op("Sub", query, self.key), self._list(self.new, self.total)
        ones = op("Cast<to=9>", op("Expand", 1, grid))
        shown = self._one_of(
            lambda: op("And", causal, op("Less", gap, limit)),
            lambda: op("And", causal, op("Or", op("Less", gap, 3), op("Less", self.key, limit))),
            lambda: op(
                "And", causal, op("Equal", op("Div", query, limit), op("Div", self.key, limit))
            ),
            lambda: op("And", causal, op("Equal", op("Mod", gap, limit), 0)),
            lambda: op("And", causal, op("Greater", self.key, op("Sub", self.total, limit))),
            lambda: op("Or", causal, op("Greater", self.key, limit)),
            lambda: op("Or", causal, op("Less", gap, -limit)),
            lambda: op("Greater", gap, self.draw.choice([-2, -1, 0])),
            lambda: op("Trilu<upper=0>", ones, self.draw.choice([self.past, self.past, 0, limit])),
            *[lambda: self._from_table(self._square_table())] * 3,
            lambda: ones,
        )
        return shown if self.draw.random() < 0.15 else op("And", shown, real)

    def _biased(self, scores):
        op, gap = self._op, self._op("Sub", self.query, self.key)
        return self._one_of(
            lambda: op("Sub", scores, op("Mul", self._float(gap), 0.05)),
            lambda: op(
                "Add", scores, op("Sin", self._float(self.draw.choice([self.key, self.query, gap])))
            ),
            lambda: op("Add", scores, op("Gather", (LONGEST,), op("Abs", gap))),
            lambda: op("Add", scores, self._from_table(np.float32(self._square_table()))),
            lambda: op("Mul", scores, op("Cos", op("Unsqueeze", self._float(self._count()), [-1]))),
            lambda: self._along(scores, self.draw.randint(0, 2)),
        )

    def _attend(self, layer, hidden, shown):
        op, past, present = self._op, f"past_{layer}", f"present_{layer}"
        new = op("Tanh", op("MatMul", hidden, (WIDTH, WIDTH)))
        past = self._maybe(
            "cache", lambda x: op(self.draw.choice(["Identity", "Tanh", "Neg"]), x), past
        )
        keys = op("Concat<axis=1>", past, new, out=present)
        read = self._maybe("keys", lambda x: self._along(x, self.draw.randint(0, 2)), keys)
        scores = op("MatMul", new, op("Transpose<perm=[0,2,1]>", read))
        is_late = self.draw.random() < 0.3
        scores = scores if is_late else self._maybe("scores", self._biased, scores)
        low = self.draw.choice([-1e9] * 12 + [-1e4] * 6 + [-3e38, -12.0])
        scores = self._one_of(
            lambda: op("Where", shown, scores, low),
            lambda: op("Add", scores, op("Mul", op("Sub", 1.0, self._float(shown)), low)),
        )
        odds = op("Softmax", self._maybe("scores", self._biased, scores))
        return op("Add", hidden, op("MatMul", odds, keys))
