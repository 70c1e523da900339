"""A step or a batch runs in pieces only where the graph shows it, and a trial agrees."""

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

IN_CHUNKS = {
    "a source as long as the prompt": (stateful.summing(*MEMORY), {"memory": normal(1, 22, 8)}),
    "a scalar offset": (stateful.with_an_offset(), {"n": np.array(0)}),
    "lengths": (stateful.summing(LENGTHS, ", int64[b] n"), {"n": np.array([22])}),
    "a threshold that it stays below": (stateful.summing(LONG_ROPE, most=np.int64(30)), {}),
    "a scale that has yet to grow": (stateful.summing(GROWING_SCALE, most=np.int64(30)), {}),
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
        "Slice 'y' picks some of the tokens",
    ),
    "the last two logits": (stateful.summing(head=KEEP, n=np.int64([2])), {}, "Slice 'y' picks"),
    "the last 16 logits": (stateful.summing(head=KEEP, n=np.int64([16])), {}, "beyond 16 tokens"),
    "a pooled output": (
        stateful.summing(head="y = ReduceMean(z, at1)"),
        {},
        "ReduceMean 'y' reduces",
    ),
    "tokens that look ahead": (
        stateful.summing("m = ReduceMean(e, at1)  x = Sub(e, m)"),
        {},
        "ReduceMean 'm' reduces over the tokens",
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
        "CumSum 'so_far' counts along the tokens",
    ),
    "a scale that grows with long prompts": (
        stateful.summing(GROWING_SCALE, most=np.int64(20)),
        {},
        "beyond 20 tokens",
    ),
    "long prompts computed otherwise": (
        stateful.summing(LONG_ROPE, most=np.int64(20)),
        {},
        "beyond 19 tokens",
    ),
}


@pytest.fixture(params=[True, False], ids=["recorded", "tried"])
def pipeline(request, tmp_path):
    def opened(model, **options):
        split_to_folder(model, tmp_path / "out", 2, verify=request.param, force=True)
        return Pipeline(tmp_path / "out", threads=1, **options)

    return opened


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", IN_CHUNKS)
def test_a_step_in_chunks(pipeline, case):
    model, side = IN_CHUNKS[case]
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
    proofs = json.loads((tmp_path / "out/manifest.json").read_text())["proofs"]
    assert proofs["chunks"]["axes"] == {"y": 1, "grown": None}
    for roles, is_tried in (None, False), ({"ids": "tokens"}, True):
        with Pipeline(tmp_path / "out", roles=roles) as pipe:
            runs = count_runs(pipe)
            pipe.sequence(chunk=11).run(["y"], {"ids": IDS})
        assert (len(runs) > 2) == is_tried


def test_a_wrong_correction_costs_speed_and_no_answer(pipeline):
    model, feeds = stateful.with_an_offset(), {"ids": IDS, "n": np.array(0)}
    with (
        pipeline(model, roles={"n": "fixed"}) as pipe,
        pytest.warns(match="a length or a position"),
    ):
        outputs = pipe.sequence(chunk=4).run(None, feeds)
    assert_same(session(model).run(None, feeds | EMPTY), outputs, 1e-4)


def test_a_trial_on_nan_does_not_bear_out_the_callers_word(tmp_path):
    head = "size = Abs(z)  low = Neg(size)  y = Log(low)"
    split_to_folder(stateful.summing(head=head), tmp_path / "out", 2, verify=False)
    assuming = Pipeline(tmp_path / "out", assume_independent=True)
    with assuming as pipe, pytest.warns(match="shows nothing"):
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


def test_the_callers_word_stands_for_the_graphs_and_not_for_the_trial(pipeline):
    """Det has no rule, and a mean over the tokens is wrong in chunks."""
    unknown = """m = Reshape(e, squares)  d = Det(m)  u = Unsqueeze(d, at2)  t = Tile(u, times)
        r = Reshape(t, back)  x = Add(e, r)"""
    shapes = {"squares": [0, 0, 2, 2, 2], "times": [1, 1, 4, 1], "back": [0, 0, 8]}
    model = stateful.summing(unknown, **{name: np.int64(each) for name, each in shapes.items()})
    expected = session(model).run(["y"], {"ids": IDS} | EMPTY)
    with pipeline(model) as pipe, pytest.warns(match="Det 'd' has no rule"):
        pipe.sequence(chunk=4).run(["y"], {"ids": IDS})
    with pipeline(model, assume_independent=True) as pipe:
        pipe.sequence(chunk=4).run(["y"], {"ids": IDS})
        runs = count_runs(pipe)
        assert_same(expected, pipe.sequence(chunk=4).run(["y"], {"ids": IDS}), 1e-4)
        assert len(runs) == 6
    wrong = pipeline(WHOLE["tokens that look ahead"][0], assume_independent=True)
    with wrong as pipe, pytest.warns(match="in a trial, its pieces differed"):
        pipe.sequence(chunk=4).run(["y"], {"ids": IDS})


def test_what_an_earlier_release_recorded_as_held_is_not_trusted(tmp_path):
    model = stateful.summing(LONG_ROPE, most=np.int64(20))
    split_to_folder(model, tmp_path / "out", 2)
    manifest = json.loads((path := tmp_path / "out/manifest.json").read_text())
    del manifest["proofs"]
    manifest["divisions"] = {"chunks": {"held": True, "joins": {"y": 1, "grown": None}}}
    path.write_text(json.dumps(manifest))
    with Pipeline(tmp_path / "out") as pipe, pytest.warns(match="beyond 19 tokens"):
        outputs = pipe.sequence(chunk=4).run(["y"], {"ids": IDS})
    assert_same(session(model).run(["y"], {"ids": IDS} | EMPTY), outputs, 1e-4)


ROWS_THAT_MEET = {
    "an axis that one row would lose": (
        "g (float[b,8] x) => (float[] y) { h = MatMul(x, w)  y = Squeeze(h) }",
        {},
    ),
    "rows that are not outermost": (
        """g (float[b,8] x) => (float[?,1] y) {
            h = MatMul(x, w)  t = Transpose(h)  y = Flatten<axis=2>(t) }""",
        {},
    ),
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
def test_rows_that_meet_run_whole_with_one_warning(pipeline, case):
    text, side = ROWS_THAT_MEET[case]
    numbers = {"at0": np.int64([0]), "at1": np.int64([1]), "five": np.int64([5])}
    model, feeds = parse(text, w=(8, 8), kernel=(8, 8, 2), **numbers), {"x": normal(9, 8)} | side
    with pipeline(model, micro_batch=2) as pipe, pytest.warns(match="a batch runs whole") as said:
        outputs = [pipe.run(None, feeds) for _ in range(2)]
    assert_same([session(model).run(None, feeds)] * 2, outputs, 1e-5)
    assert len(said) == 1
