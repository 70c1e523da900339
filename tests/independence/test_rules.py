"""What each rule allows is right in onnxruntime at any size, and what it denies is wrong.

No trial is involved. Each case makes `x` from the embeddings `e`, in a causal decoder.
"""

import numpy as np
import pytest

from onnxsplit.model.files.read import read_model
from onnxsplit.model.graph.flow import Flow
from onnxsplit.model.independence.pieces import Variable, formula, quotient
from onnxsplit.split.probe.workload import Workload

from ..models import stateful
from ..support import normal, parse, session

IDS = np.random.default_rng(0).integers(0, 200, (6, 40))
NUMBERS = {
    "flat": np.int64([-1, 8]),
    "heads": np.int64([0, 0, 2, 4]),
    "back": np.int64([0, 0, 8]),
    "last": np.int64([-1]),
    "twice": np.int64([1, 1, 2]),
    "eight": np.int64([8]),
    "many": np.int64(30),
    "before": np.int64([0, 2, 0, 0, 0, 0]),
    "kernel": (8, 8, 1),
    "wide": (8, 8, 3),
    "square": (8, 8),
    "scale": (8,),
    "places": (64, 8),
}
SAME_SHAPE = "dims = Shape(e)  x = Reshape(t, dims)"
CHANNELS_FIRST = "c = Transpose<perm=[0,2,1]>(e)  {}  x = Transpose<perm=[0,2,1]>(t)"
TOTAL = "all = Add(seen, new)"
BOTH, ROWS, TOKENS, NEITHER = (True, True), (True, False), (False, True), (False, False)
CASES = {
    "x = Tanh(e)": BOTH,
    f"f = Reshape(e, flat)  t = Gemm(f, square)  {SAME_SHAPE}": BOTH,
    f"f = Reshape(e, flat)  t = Softmax<axis=0>(f)  {SAME_SHAPE}": NEITHER,
    f"t = Transpose<perm=[1,0,2]>(e)  {SAME_SHAPE}": NEITHER,
    "h = Reshape(e, heads)  s = Softmax(h)  x = Reshape(s, back)": BOTH,
    "x = Softmax<axis=0>(e)": TOKENS,
    "x = Softmax<axis=1>(e)": ROWS,
    "x = LayerNormalization(e, scale)": BOTH,
    "x = LayerNormalization<axis=1>(e, scale)": ROWS,
    "x = CumSum(e, zero)": TOKENS,
    "x = CumSum(e, one)": ROWS,
    'x = Einsum<equation="bsi,io->bso">(e, square)': BOTH,
    'x = Einsum<equation="bsi,bti,btj->bsj">(e, e, e)': ROWS,
    "t = Tile(e, twice)  x = Slice(t, at0, eight, at2)": BOTH,
    "a, b = Split<axis=2, num_outputs=2>(e)  x = Concat<axis=2>(b, a)": BOTH,
    "t = Pad(e, before)  x = Slice(t, at0, new, at1)": ROWS,
    "t = Gather(e, at0)  x = Add(e, t)": TOKENS,
    "t = Gather<axis=1>(e, last)  x = Add(e, t)": ROWS,
    "t = Slice(e, at0, at1, at1)  x = Add(e, t)": ROWS,
    "best, i = TopK(e, eight)  x = GatherElements<axis=2>(e, i)": BOTH,
    "x = Trilu(e)": ROWS,
    CHANNELS_FIRST.format("t = Conv(c, kernel)"): BOTH,
    CHANNELS_FIRST.format("t = Conv<pads=[2,0]>(c, wide)"): ROWS,
    CHANNELS_FIRST.format("t = InstanceNormalization(c, scale, scale)"): ROWS,
    CHANNELS_FIRST.format("t = MaxPool<kernel_shape=[3], pads=[2,0]>(c)"): ROWS,
    "q, s, o = DynamicQuantizeLinear(e)  x = DequantizeLinear(q, s, o)": NEITHER,
    f"{TOTAL}  t = Slice(places, seen, all)  x = Add(e, t)": BOTH,
    "t = Slice(places, at0, new)  x = Add(e, t)": ROWS,
    "n = Shape<end=1>(e)  f = Cast<to=1>(n)  x = Mul(e, f)": TOKENS,
    "f = Cast<to=1>(seen)  x = Add(e, f)": ROWS,
    f"""{TOTAL}  long = Greater(all, many)  x = If(long) <then_branch = a () => (float[] p)
        {{ p = Neg(e) }}, else_branch = b () => (float[] q) {{ q = Abs(e) }}>""": ROWS,
    "x = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(e, e, e)": ROWS,
}
"""For each case, whether micro-batches are right, and whether chunks are."""


def prover_of(model):
    flow, workload = Flow(read_model(model)), Workload.of(())
    return workload.prover(flow, workload.find_roles(flow))


def run(whole, ids, held=None):
    held = np.zeros((len(ids), 0, 8), np.float32) if held is None else held
    return whole.run(None, {"ids": ids, "held": held})


@pytest.mark.parametrize("mix", CASES)
def test_what_is_allowed_is_what_is_right(mix):
    model = stateful.summing(mix, **NUMBERS)
    model.opset_import[0].version = 23
    whole, prover, held, chunks = session(model), prover_of(model), None, []
    for start in range(0, 40, 8):
        y, held = run(whole, IDS[:, start : start + 8], held)
        chunks.append(y)
    rows = [run(whole, some)[0] for some in np.split(IDS, 3)]
    joined = np.concatenate(rows), np.concatenate(chunks, 1)
    right = tuple(np.allclose(run(whole, IDS)[0], each, atol=1e-4) for each in joined)
    allowed = tuple(not prover.prove(way).why_not(["y"], 40) for way in ("micro_batches", "chunks"))
    assert allowed == right == CASES[mix]


def fused_attention(node, cache="b,2,p,4"):
    return parse(
        f"""g (float[b,s,8] x, int64[b,t] attention_mask, float[{cache}] past_key,
            float[{cache}] past_value)
            => (float[b,s,8] y, float[b,2,t,4] present_key, float[b,2,t,4] present_value) {{
            shown = Cast<to=6>(attention_mask)  wide = Unsqueeze(attention_mask, middle)
            seen = Cast<to=9>(wide)  y, present_key, present_value = {node} }}""",
        '"": 23, "com.microsoft": 1',
        middle=np.int64([1, 2]),
    )


STANDARD = (
    "Attention<q_num_heads=2, kv_num_heads=2, is_causal={}>(x, x, x, {}, past_key, past_value)"
)
MULTI_HEAD = """com.microsoft.MultiHeadAttention<num_heads=2, unidirectional={}>
    (x, x, x, "", {}, "", past_key, past_value)"""


@pytest.mark.parametrize(("node", "mask"), [(STANDARD, "seen"), (MULTI_HEAD, "shown")])
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("is_masked", [False, True])
def test_fused_attention_needs_its_flag_for_chunks_and_its_mask_for_batches(
    node, mask, is_causal, is_masked
):
    prover = prover_of(fused_attention(node.format(is_causal, mask if is_masked else '""')))
    assert (not prover.prove("chunks").why_not(["y"])) == is_causal
    assert (not prover.prove("decode_batches").why_not(["y"])) == is_masked
    assert not prover.prove("micro_batches").why_not(["y"]) and not prover.prove("rewind").fault


@pytest.mark.parametrize(
    ("update", "is_appended"),
    [
        ("grown = Concat<axis=1>(past_0, k)", True),
        (
            "a = Transpose(past_0)  b = Transpose(k)  c = Concat<axis=1>(a, b)"
            "  grown = Transpose(c)",
            True,
        ),
        ("a = Neg(past_0)  grown = Concat<axis=1>(a, k)", False),
        ("c = Concat<axis=1>(past_0, k)  grown = Gather<axis=2>(c, swap)", False),
    ],
)
def test_only_a_cache_that_is_added_to_is_rewound(update, is_appended):
    model = parse(
        f"""g (float[b,s,2] k, float[b,p,2] past_0) => (float[b,s,2] y, float[b,t,2] present_0) {{
            {update}  present_0 = Identity(grown)  y = Neg(k) }}""",
        swap=np.int64([1, 0]),
    )
    past = normal(1, 3, 2)
    _, present = session(model).run(None, {"k": normal(1, 2, 2, seed=1), "past_0": past})
    assert (not prover_of(model).prove("rewind").fault) == is_appended
    assert np.array_equal(present[:, :3], past) == is_appended


def test_formulas_divide_exactly_or_not_at_all():
    rows, past, new = (formula(Variable(name)) for name in ("rows", "past", "new"))
    assert quotient(12 * rows * (past + new), 4 * (past + new)) == 3 * rows
    assert quotient(rows * past + new, rows) is None and quotient(6 * rows, 4) is None
    assert (past + new) - past - new == 0


ATTENTION = """present = Concat<axis=1>(past, x)  keys = Transpose<perm=[0,2,1]>(present)
    scores = MatMul(x, keys)  before = Shape<start=1, end=2>(past)  new = Shape<start=1, end=2>(x)
    all = Add(before, new)  p = Squeeze(before)  n = Squeeze(new)  t = Squeeze(all)
    slots = Range(zero, t, one)  own = Range(p, t, one)  column = Unsqueeze(own, at1)
    causal = LessOrEqual(slots, column)  ones = Cast<to=1>(causal)"""
ATTEND = "masked = Where(shown, scores, low)  odds = Softmax(masked)  y = MatMul(odds, present)"
IN_CHUNKS = {
    f"shown = Identity(causal)  {ATTEND}": True,
    """like = CastLike(low, scores)  masked = Where(causal, scores, like)  odds = Softmax(masked)
        y = MatMul(odds, present)""": True,
    """masked = Where(causal, scores, low)  top = ReduceMax(masked, at2)  less = Sub(masked, top)
        odds = Softmax(less)  y = MatMul(odds, present)""": True,
    f"moved = Pad(ones, shift, unit)  shown = Cast<to=9>(moved)  {ATTEND}": False,
    "block = Slice(ones, before, all, at1)  mean = ReduceMean(block, at1)  y = Mul(x, mean)": False,
    "some = Expand(unit, before)  top = ReduceMax(some)  any = Relu(top)  y = Add(x, any)": False,
    f"""i = Range(zero, n, one)  j = Unsqueeze(i, at1)  square = LessOrEqual(i, j)
        size = Concat<axis=0>(before, new)  open = Expand(yes, size)
        tall = Concat<axis=0>(open, square)  shown = Transpose(tall)  {ATTEND}""": False,
    "flipped = Transpose<perm=[0,2,1]>(scores)  y = Flatten(flipped)": False,
}


@pytest.mark.parametrize("body", IN_CHUNKS)
def test_masks_that_look_alike_are_told_apart(body):
    model = parse(
        f"""g (float[b,s,8] x, float[b,p,8] past) => (float[] y, float[b,t,8] present) {{
            {ATTENTION}  {body} }}""",
        **{name: np.int64(k) for k, name in enumerate(["zero", "one"])},
        **{f"at{k}": np.int64([k]) for k in (1, 2)},
        low=np.float32(-1e9),
        unit=np.float32(1),
        yes=np.bool_(True),
        shift=np.int64([0, 1, 0, -1]),
    )
    whole, x = session(model), normal(1, 6, 8) / 2
    expected, _ = whole.run(None, {"x": x, "past": x[:, :0]})
    pieces = [whole.run(["y"], {"x": x[:, k : k + 3], "past": x[:, :k]})[0] for k in (0, 3)]
    joined = np.concatenate(pieces, 1)
    is_right = joined.shape == expected.shape and np.allclose(joined, expected, atol=1e-5)
    assert is_right == IN_CHUNKS[body] == (not prover_of(model).prove("chunks").why_not(["y"]))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (
            21,
            """n = Shape<end=1>(x)  rest = Sub(most, n)  size = Concat<axis=0>(rest, two)
            none = ConstantOfShape(size)  full = Concat<axis=0>(x, none)  sum = ReduceSum(full, at0)
            y = Sub(x, sum)""",
        ),
        (
            12,
            "t = Transpose(x)  u = Unsqueeze<axes=[2]>(t)  s = LogSoftmax(u)"
            "  y = Transpose<perm=[1,0,2]>(s)",
        ),
        (13, "y, a, b, c, d = BatchNormalization(x, scale, scale, scale, scale)"),
        (21, "u = Unsqueeze(x, at1)  best, y = MaxPool<kernel_shape=[2]>(u)"),
    ],
    ids=["padded to a fixed batch", "flattened", "training", "indices"],
)
def test_rows_that_meet_in_odd_ways_are_denied(opset, body):
    numbers = {"most": [64], "two": [2], "at0": [0], "at1": [1]}
    weights = {name: np.int64(value) for name, value in numbers.items()}
    model = parse(
        f"g (float[b,2] x) => (float[] y) {{ {body} }}",
        f'"": {opset}',
        scale=np.float32([1, 2]),
        **weights,
    )
    model.graph.output[0].ClearField("type")
    whole, x = session(model), normal(4, 2)
    halves = [whole.run(None, {"x": half})[0] for half in np.split(x, 2)]
    assert not np.allclose(np.concatenate(halves), whole.run(None, {"x": x})[0])
    assert prover_of(model).prove("micro_batches").why_not(["y"])
