"""Each kind of cache and state, from step to step, with none of them fed."""

import json

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, split_to_folder

from ..models import stateful
from ..support import assert_same, normal, parse, session

X = normal(1, 50, 32)


@pytest.fixture(params=["verified", "with no roles recorded"])
def pipeline(request, tmp_path):
    def opened(model, **options):
        result = split_to_folder(model, tmp_path / "out", 2, **options)
        assert {c.name: c.status for c in result.verification.checks}["steps"] == "passed"
        if request.param != "verified":
            manifest = json.loads((path := tmp_path / "out/manifest.json").read_text())
            del manifest["roles"], manifest["proofs"]
            path.write_text(json.dumps(manifest))
        return Pipeline(tmp_path / "out", threads=1)

    return opened


def tokens(start, stop, width=None):
    return {"x0": X[:, start:stop], "valid": np.int64([np.arange(width or stop) < stop])}


def single_pass(model, room=0):
    caches = {f"old_{n}": np.zeros((1, 1, room, 16), "f4") for n in ("k0", "v0", "k1", "v1")}
    return session(model).run(["y"], tokens(0, 50) | caches)[0]


def needs_windows():
    try:
        session(stateful.windowed(8))
    except Exception:
        pytest.skip("this onnxruntime has no windowed caches")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "room"),
    [
        (stateful.grouped(head_size="d"), 0),
        (stateful.dequantised(), 0),
        (stateful.grouped(past=64), 64),
        (stateful.windowed(16), 16),
        (stateful.windowed(128), 128),
    ],
    ids=["symbolic heads", "dequantised", "fixed length", "short window", "long window"],
)
def test_chunks_and_single_tokens_equal_the_single_pass(pipeline, model, room):
    if room in (16, 128):
        needs_windows()
    with pipeline(model) as pipe, pipe.sequence(chunk=7) as sequence:
        steps = [tokens(0, 30), *(tokens(k, k + 1) for k in range(30, 50))]
        outputs = [sequence.run(["y"], step)[0] for step in steps]
    assert_same(single_pass(model, room), np.concatenate(outputs, 1), 1e-2)


def test_a_window_is_rewound_only_until_it_is_full(pipeline):
    needs_windows()
    with pipeline(model := stateful.windowed(16)) as pipe, pipe.sequence() as sequence:
        sequence.run(["y"], tokens(0, 12) | {"x0": np.hstack([X[:, :5], -X[:, 5:12]])})
        sequence.rewind(5)
        assert_same([single_pass(model, 16)[:, 5:]], sequence.run(["y"], tokens(5, 50)), 1e-4)
        with pytest.raises(InputError, match="window of 16 tokens"):
            sequence.rewind(49)


def test_a_static_mask_is_as_long_as_the_caller_says(pipeline):
    dims = {"batch": 1, "seq": 5, "past": 64, "total": 64}
    model = stateful.grouped()
    with pipeline(model, fix_dims=True, dims=dims) as pipe, pipe.sequence() as sequence:
        outputs = [sequence.run(["y"], tokens(k, k + 5, 64))[0] for k in range(0, 50, 5)]
    assert_same(single_pass(model), np.concatenate(outputs, 1), 1e-4)


@pytest.mark.parametrize("layout", ["scattered", "padded in front", "padded behind"])
def test_static_caches_give_what_growing_ones_do(pipeline, layout):
    def feeds(place, x):
        shown = np.arange(12) <= place
        if layout == "padded in front":
            shown = shown[::-1]
        elif layout == "padded behind":
            shown = (np.arange(12) < place) | (np.arange(12) == 11)
        step = {"x0": x, "bias": np.float32([[np.where(shown, 0, -1e4)]])}
        return step | ({"place": np.array([place])} if layout == "scattered" else {})

    whole, caches = session(stateful.growing()), [normal(1, 0, 8)] * 2
    model = stateful.scattered() if layout == "scattered" else stateful.for_an_npu()
    with pipeline(model) as pipe, pipe.sequence() as sequence:
        for place in range(12):
            if place == 4:
                sequence.run(["y"], feeds(place, normal(1, 1, 8, seed=99)))
                sequence.rewind(place)
            x, bias = normal(1, 1, 8, seed=place), np.zeros((1, 1, place + 1), np.float32)
            y, *caches = whole.run(
                None, {"x0": x, "bias": bias, "old0": caches[0], "old1": caches[1]}
            )
            assert_same([y], sequence.run(["y"], feeds(place, x)), 1e-5)
        if layout != "scattered":
            with pytest.raises(InputError, match="has room for 11"):
                sequence.run(["y"], feeds(11, x))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "x", "axis", "start"),
    [
        (stateful.convolving(), normal(2, 4, 9), 2, {"before": np.zeros((2, 4, 2), "f4")}),
        (stateful.recurrent(), normal(9, 1, 4), 0, {"h": np.zeros((1, 1, 4), "f4")}),
        (stateful.recurrent(h=(1, 1, 4)), normal(9, 1, 4), 0, {}),
    ],
    ids=["convolution", "GRU", "GRU with a default"],
)
def test_a_state_is_carried_through_chunks_and_never_rewound(pipeline, model, x, axis, start):
    with pipeline(model) as pipe, pipe.sequence(chunk=3) as sequence:
        outputs = [sequence.run(["y"], {"x": piece})[0] for piece in np.split(x, [7], axis)]
        with pytest.raises(InputError, match="keeps no row for each token"):
            sequence.rewind(7)
    assert_same(session(model).run(["y"], {"x": x} | start), [np.concatenate(outputs, axis)], 1e-5)


@pytest.mark.parametrize("is_handed_back", [True, False])
def test_a_cross_attention_cache_is_fed_once_and_outlives_a_rewind(pipeline, is_handed_back):
    more = ("y = Identity(z)  same = Identity(other)", ", float[b,f,8] same") * is_handed_back
    model = stateful.summing(
        "m = ReduceMean(other, at1)  x = Add(e, m)", ", float[b,f,8] other", *more
    )
    ids, other = np.arange(9)[None], normal(1, 9, 8)
    (expected,) = session(model).run(["y"], {"ids": ids, "other": other, "held": normal(1, 0, 8)})
    with pipeline(model) as pipe, pipe.sequence() as sequence:
        with pytest.raises(InputError, match="'other'"):
            sequence.run(["y"], {"ids": ids})
        sequence.run(["y"], {"ids": ids, "other": other})
        other[:] = 0  # the caller's own array
        sequence.rewind(3)
        assert_same([expected[:, 3:]], sequence.run(["y"], {"ids": ids[:, 3:]}), 1e-5)


def test_a_state_that_is_the_last_input_is_not_the_callers_array(tmp_path):
    model = parse(
        """g (float[b,8] x, float[b,8] before) => (float[b,8] y, float[b,8] x) {
            h = MatMul(x, w)  y = Sub(h, before) }""",
        w=(8, 8),
    )
    split_to_folder(model, tmp_path / "out", 2, verify=False)
    first, second = normal(1, 8), normal(1, 8, seed=1)
    with Pipeline(tmp_path / "out") as pipe, pipe.sequence(states={"before": "x"}) as sequence:
        sequence.run(["y"], {"x": (frame := first.copy())})
        frame[:] = second
        outputs = sequence.run(["y"], {"x": frame})
    assert_same(session(model).run(["y"], {"x": second, "before": first}), outputs, 1e-5)
