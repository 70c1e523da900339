"""A float16 cut that overflows is an error, and a mask's own infinities are not."""

import numpy as np
import pytest

from onnxsplit import (
    OnnxSplitting,
    Pipeline,
    RunError,
    VerificationError,
    export_folder,
    run_folder,
    split_onnx,
    split_to_folder,
)

from ..export.test_gpus import runner
from ..support import assert_same, default_session, normal, parse

LOWEST = np.finfo(np.float16).min
AFTER = {
    "norm": ("float16[b,8]", "n = LayerNormalization(hidden, gain)  y = MatMul(n, small)"),
    "labels": ("int64[b,1]", "n = LayerNormalization(hidden, gain)  y = ArgMax<axis=1>(n)"),
    "scale": ("float16[b,8]", "y = MatMul(hidden, small)"),
}


def growing(after="norm", fill=0):
    """The first element of `hidden` is 10,000 times that of `x`. `fill` may be a mask's."""
    output, tail = AFTER[after]
    return parse(
        f"""g (float16[b,8] x) => ({output} y) {{ floored = Max(x, fill)
            t = MatMul(floored, w)  hidden = MatMul(t, w)  {tail} }}""",
        w=np.float16(np.diag([100, *[1] * 7])),
        fill=np.float16(fill or -100),
        gain=np.ones(8, np.float16),
        small=np.float16(np.eye(8) / 1000),
    )


def feeds_with(first):
    return {"x": np.float16([[first, 1, 2, 3, 4, 5, 6, 7]])}


@pytest.mark.parametrize("first", [50, -50])
@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("fill", [0, -np.inf])
def test_an_overflow_names_its_cut_wherever_parts_run(tmp_path, after, fill, first):
    model, parts = growing(after, fill), tmp_path / "parts"
    assert split_to_folder(model, parts, cut_points=["hidden"]).verification.passed
    assert np.isfinite(default_session(model).run(None, feeds_with(first))[0]).all()
    words = r"'hidden' overflows at the cut 0\|1"
    with Pipeline(parts) as pipe:
        with pytest.raises(RunError, match=words):
            pipe.run(None, feeds_with(first))
        assert_same(
            default_session(model).run(None, feeds_with(1)), pipe.run(None, feeds_with(1)), 0.01
        )
    with pytest.raises(RunError, match=words):
        run_folder(parts, feeds_with(first))


def test_scores_that_overflow_beside_their_mask_are_named_by_their_nan(tmp_path):
    model = parse(
        """g (float16[b,8] x) => (float16[b,8] y) { t = MatMul(x, w)  scores = MatMul(t, w)
            masked = Add(scores, mask)  shares = Softmax(masked)  y = MatMul(shares, w) }""",
        w=np.float16(np.diag([100, *[1] * 7])),
        mask=np.float16([0] * 7 + [-np.inf]),
    )
    split_to_folder(model, tmp_path / "parts", cut_points=["masked"], verify=False)
    assert np.isfinite(run_folder(tmp_path / "parts", feeds_with(1))["y"]).all()
    with pytest.raises(RunError, match="'masked' overflows"):
        run_folder(tmp_path / "parts", feeds_with(50))


@pytest.mark.parametrize("node", ["Reciprocal(x)", "Div(one, x)", "Exp(x)", "Sub(x, large)"])
def test_what_is_infinite_by_right_crosses(tmp_path, node):
    model = parse(
        f"g (float16[3] x) => (float16[3] y) {{ a = {node}  y = Clip(a, low, one) }}",
        one=np.float16(1),
        low=np.float16(-1),
        large=np.float16(65500),
    )
    split_to_folder(model, tmp_path / "parts", cut_points=["a"], verify=False)
    feeds = {"x": np.float16([0, 100, -100])}
    assert_same(
        default_session(model).run(None, feeds)[0], run_folder(tmp_path / "parts", feeds)["y"], 0.01
    )


def test_the_runner_names_the_cut_too(tmp_path):
    split_to_folder(growing(), tmp_path / "parts", cut_points=["hidden"], verify=False)
    export_folder(tmp_path / "parts", tmp_path / "boards", to="boards")
    np.savez(tmp_path / "x.npz", **feeds_with(50))
    done = runner(tmp_path / "boards", tmp_path / "x.npz", tmp_path / "y.npz")
    assert done.returncode == 2 and "'hidden' overflows at the cut 0|1" in done.stderr


@pytest.mark.parametrize("cut", ["bias", "masked"])
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, np.inf])
def test_a_masks_infinities_are_no_overflow(tmp_path, cut, is_fed, fill):
    """In the last row all is hidden, for which the model itself may give NaN."""
    shown, sign = np.bool_([[1, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]]), "Sub" if fill > 0 else "Add"
    port, made = "bool[b,4] mask", "bias = Where(mask, zero, fill)"
    feeds = {"x": np.float16(normal(3, 4) * 30), "mask": shown}
    constants = {"zero": np.float16(0), "fill": np.float16(fill)}
    if is_fed:
        port, made, constants = "float16[b,4] mask", "bias = Add(mask, mask)", {}
        feeds["mask"] = np.float16(np.where(shown, 0, fill))
    model = parse(
        f"""g (float16[b,4] x, {port}) => (float16[b,4] y) {{ {made}
            scores = MatMul(x, w)  masked = {sign}(scores, bias)  y = Softmax(masked) }}""",
        w=np.float16(np.eye(4)),
        **constants,
    )
    split_to_folder(model, tmp_path / "parts", cut_points=[cut], verify=False)
    with Pipeline(tmp_path / "parts") as pipe:
        (actual,), (expected,) = (each.run(None, feeds) for each in (pipe, default_session(model)))
    np.testing.assert_allclose(actual[:2], expected[:2], atol=0.01)


def test_parts_in_memory_are_verified():
    model = growing(fill=50)
    with pytest.raises(VerificationError, match="'hidden' as float16"):
        split_onnx(model, cut_points=["hidden"])
    splitting = OnnxSplitting(model)
    extremities = splitting.split_segment(cut_points=["hidden"])
    with pytest.raises(VerificationError):
        splitting.make_onnx(extremities)
    assert len(splitting.make_onnx(extremities, verify=False)) == 2
    assert len(split_onnx(model, cut_points=["hidden"], verify=False)) == 2


def test_parts_in_memory_that_cannot_be_proven_come_with_a_warning():
    text = "g (float[2] x) => (float[2] y) { a = Neg(x)  y = vendor.Unknown(a) }"
    with pytest.warns(UserWarning, match="NOT VERIFIED") as caught:
        assert len(split_onnx(parse(text, '"": 21, "vendor": 1'), 2)) == 2
    assert caught[0].filename == __file__
