"""A step or a batch is divided only where that is proven, by verification or by a trial."""

import json
import warnings

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, split_to_folder

from ..models import stateful
from ..support import assert_same, count_runs, normal, parse, session

IDS = np.random.default_rng(0).integers(0, 200, (1, 22))
EMPTY = {"held": np.zeros((1, 0, 8), np.float32)}
MEMORY = "m = ReduceMean(memory, at1)  x = Add(e, m)", ", float[b,frames,8] memory"
LENGTHS = """count = Squeeze(new)  places = Range(zero, count, one)  tall = Unsqueeze(n, at1)
    real = Less(places, tall)  deep = Unsqueeze(real, at2)  ones = Cast<to=1>(deep)
    x = Mul(e, ones)"""
KEEP = "first = Neg(n)  y = Slice(z, first, end, at1)"
LONG_ROPE = "all = Add(seen, new)  long = Greater(all, most)  far = Neg(e)  x = Where(long, far, e)"
GROWING_SCALE = "all = Add(seen, new)  top = Max(all, most)  f = Cast<to=1>(top)  x = Div(e, f)"
COUNTS_AN_ID = """found = Equal(ids, special)  ones = Cast<to=1>(found)  so_far = CumSum(ones, one)
    tall = Unsqueeze(so_far, at2)  x = Add(e, tall)"""

DIVIDED = {
    "a source as long as the prompt": (stateful.summing(*MEMORY), {"memory": normal(1, 22, 8)}),
    "a scalar offset": (stateful.with_an_offset(), {"n": np.array(0)}),
    "lengths": (stateful.summing(LENGTHS, ", int64[b] n"), {"n": np.array([22])}),
    "the last token's logits": (
        stateful.summing(head="y = Gather<axis=1>(z, i)", i=np.int64(-1)),
        {},
    ),
    "tokens last": (stateful.summing(head="y = Transpose<perm=[0,2,1]>(z)"), {}),
}
WHOLE = {
    "lengths with padding": (
        stateful.summing(LENGTHS, ", int64[b] n"),
        {"n": np.array([15])},
        "'n' does not count",
    ),
    "logits to keep": (
        stateful.summing(inputs=", int64[1] n", head=KEEP),
        {"n": np.array([3])},
        "what 'n' should be in a chunk",
    ),
    "the last two logits": (stateful.summing(head=KEEP, n=np.int64([2])), {}, "do not join"),
    "the last 16 logits": (stateful.summing(head=KEEP, n=np.int64([16])), {}, "up to some length"),
    "a pooled output": (stateful.summing(head="y = ReduceMean(z, at1)"), {}, "'y' differs"),
    "tokens that look ahead": (
        stateful.summing("m = ReduceMean(e, at1)  x = Sub(e, m)"),
        {},
        "'y' differs",
    ),
    "dynamic quantisation of one range": (
        stateful.summing(
            "u = Sign(e)  q, s, o = DynamicQuantizeLinear(u)  x = DequantizeLinear(q, s, o)"
        ),
        {},
        "one scale",
    ),
    "a special id that later tokens count": (
        stateful.summing(COUNTS_AN_ID, special=IDS[0, 2]),
        {},
        "'y' differs",
    ),
    "a scale that grows with long prompts": (
        stateful.summing(GROWING_SCALE, most=np.int64(20)),
        {},
        "reaches 20 tokens",
    ),
    "long prompts computed otherwise": (
        stateful.summing(LONG_ROPE, most=np.int64(20)),
        {},
        "reaches 20 tokens",
    ),
}


@pytest.fixture(params=[True, False], ids=["recorded", "tried"])
def pipeline(request, tmp_path):
    def opened(model, **options):
        split_to_folder(model, tmp_path / "out", 2, verify=request.param, force=True)
        return Pipeline(tmp_path / "out", threads=1, **options)

    return opened


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", DIVIDED)
def test_a_step_in_chunks(pipeline, case):
    model, side = DIVIDED[case]
    feeds = {"ids": IDS} | side
    with pipeline(model) as pipe:
        pipe.sequence(chunk=4).run(["y"], feeds)
        runs = count_runs(pipe)
        outputs = pipe.sequence(chunk=4).run(None, feeds)
    assert_same(session(model).run(None, feeds | EMPTY), outputs, 1e-4)
    assert len(runs) == 6


@pytest.mark.parametrize("case", WHOLE)
def test_a_step_that_runs_whole_with_one_warning(pipeline, case):
    model, side, cause = WHOLE[case]
    feeds = {"ids": IDS} | side
    with pipeline(model) as pipe, pytest.warns(RuntimeWarning, match=cause) as said:
        outputs = [pipe.sequence(chunk=7).run(["y"], feeds) for _ in range(2)]
    assert_same([session(model).run(["y"], feeds | EMPTY)] * 2, outputs, 1e-4)
    assert len(said) == 1


def test_a_recorded_proof_needs_no_trial_and_a_corrected_role_does(tmp_path):
    split_to_folder(stateful.summing(), tmp_path / "out", 2)
    divisions = json.loads((tmp_path / "out/manifest.json").read_text())["divisions"]
    assert divisions["chunks"]["joins"] == {"y": 1, "grown": None}
    for roles, is_tried in (None, False), ({"ids": "tokens"}, True):
        with Pipeline(tmp_path / "out", roles=roles) as pipe:
            runs = count_runs(pipe)
            pipe.sequence(chunk=11).run(["y"], {"ids": IDS})
        assert (len(runs) > 2) == is_tried


def test_a_wrong_correction_costs_speed_and_no_answer(pipeline):
    model, feeds = stateful.with_an_offset(), {"ids": IDS, "n": np.array(0)}
    with pipeline(model, roles={"n": "fixed"}) as pipe, pytest.warns(match="'y' differs"):
        outputs = pipe.sequence(chunk=4).run(None, feeds)
    assert_same(session(model).run(None, feeds | EMPTY), outputs, 1e-4)


def test_a_trial_on_nan_proves_nothing(tmp_path):
    head = "size = Abs(z)  low = Neg(size)  y = Log(low)"
    split_to_folder(stateful.summing(head=head), tmp_path / "out", 2, verify=False)
    with Pipeline(tmp_path / "out") as pipe, pytest.warns(match="proves nothing"):
        pipe.sequence(chunk=4).run(["y"], {"ids": IDS})


@pytest.mark.parametrize("case", ["tokens that look ahead", "long prompts computed otherwise"])
def test_a_rewind_within_a_step_is_refused_if_its_later_tokens_mattered(pipeline, case):
    model, _, _ = WHOLE[case]
    with pipeline(model) as pipe, pipe.sequence() as sequence:
        sequence.run(["y"], {"ids": IDS})
        expected = sequence.run(["y"], {"ids": IDS[:, :1]})
        with pytest.raises(InputError, match="within a step"):
            sequence.rewind(5)
        sequence.rewind(22)
        assert_same(expected, sequence.run(["y"], {"ids": IDS[:, :1]}))


def test_padding_that_counts_give_is_not_chunked(pipeline):
    model = stateful.grouped(counted=False)
    empty = {f"old_{name}": normal(1, 1, 0, 16) for name in ("k0", "v0", "k1", "v1")}
    with pipeline(model) as pipe:
        for last in (8, 5):
            feeds = {"x0": normal(1, 9, 32), "last": np.int32([last]), "total": np.array(9, "i4")}
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                (y,) = pipe.sequence(chunk=4).run(["y"], feeds)
            (expected,) = session(model).run(["y"], feeds | empty)
            assert_same(expected[:, : last + 1], y[:, : last + 1], 1e-4)
            assert len(said) == (last == 5)


def test_a_join_that_one_token_hides_is_not_used_for_more(pipeline):
    model = parse(
        """g (float[b,s,8] x) => (float[?,8] y) {
            h = MatMul(x, w)  t = Transpose<perm=[1,0,2]>(h)  y = Reshape(t, flat) }""",
        w=(8, 8),
        flat=np.int64([-1, 8]),
    )
    with pipeline(model, micro_batch=1) as pipe, pytest.raises(InputError, match="'y' differs"):
        feeds = {"x": normal(4, 1, 8)}
        assert_same(session(model).run(None, feeds), pipe.run(None, feeds), 1e-5)
        pipe.run(None, {"x": normal(4, 3, 8)})


def test_a_last_micro_batch_that_loses_its_axis_is_refused(pipeline):
    model = parse("g (float[b,8] x) => (float[] y) { h = MatMul(x, w)  y = Squeeze(h) }", w=(8, 8))
    with pipeline(model, micro_batch=2) as pipe:
        feeds = {"x": normal(4, 8)}
        assert_same(session(model).run(None, feeds), pipe.run(None, feeds), 1e-5)
        with pytest.raises(InputError, match="one row cannot give 'y'"):
            pipe.run(None, {"x": normal(5, 8)})


ROWS_THAT_MEET = {
    "the first five rows": (
        "g (float[batch,8] x) => (float[?,8] y) { h = MatMul(x, w)  y = Slice(h, at0, five, at0) }",
        {},
    ),
    "frames that a convolution reaches across": (
        """g (float[t,8] x) => (float[t,8] y) { h = MatMul(x, w)  u = Unsqueeze(h, at0)
            v = Transpose<perm=[0,2,1]>(u)  c = Conv<dilations=[4], pads=[4,0]>(v, kernel)
            d = Transpose<perm=[0,2,1]>(c)  y = Squeeze(d, at0) }""",
        {},
    ),
    "a cut to the longest row": (
        """g (float[batch,8] x, int64[batch] n) => (float[batch,1] y) { h = MatMul(x, w)
            most = ReduceMax(n)  cut = Slice(h, at0, most, at1)  y = ReduceMean(cut, at1) }""",
        {"n": np.int64([8, 3, 5, 2, 2, 2, 1, 4, 4])},
    ),
}


@pytest.mark.parametrize("case", ROWS_THAT_MEET)
def test_rows_that_meet_only_in_the_callers_batch_are_refused(pipeline, case):
    text, side = ROWS_THAT_MEET[case]
    numbers = {"at0": np.int64([0]), "at1": np.int64([1]), "five": np.int64([5])}
    model = parse(text, w=(8, 8), kernel=(8, 8, 2), **numbers)
    with pipeline(model, micro_batch=2) as pipe, pytest.raises(InputError, match="'y' differs"):
        pipe.run(None, {"x": normal(9, 8)} | side)
