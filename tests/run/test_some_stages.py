"""A request runs only the stages between what it is fed and what it asks for."""

import numpy as np
import onnx
import pytest

from onnxsplit import InputError, Pipeline, plan_split, split_to_folder
from onnxsplit.ort.stage import Stage

from ..models.decoder import fused_decoder, step_feeds
from ..support import assert_chain_equals, assert_same, normal, parse, part_files, run_model

IMAGE, POINTS = {"image": normal(3, 16)}, {"points": normal(3, 2)}


def segmenter():
    """An encoder with two results, and a decoder that also measures the image."""
    return parse(
        """g (float[n,16] image, float[n,2] points) => (float[n,16] masks) {
            fine = MatMul(image, a)  coarse = MatMul(fine, b)  both = Add(fine, coarse)
            prompt = MatMul(points, c)  sizes = Shape(image)  spread = Expand(prompt, sizes)
            mixed = Add(both, spread)  masks = MatMul(mixed, d) }""",
        a=(16, 16),
        b=(16, 16),
        c=(2, 16),
        d=(16, 16),
    )


@pytest.fixture
def pipe(tmp_path):
    split_to_folder(segmenter(), tmp_path / "out", cut_points=["coarse", "mixed"])
    with Pipeline(tmp_path / "out", threads=1, micro_batch=2) as pipe:
        yield pipe


@pytest.mark.filterwarnings("ignore:a batch runs whole")
def test_an_encoder_runs_once_and_the_decoder_without_the_image(pipe, monkeypatch):
    ran, run = [], Stage.run
    monkeypatch.setattr(
        Stage, "run", lambda s, *a, **k: ran.append(s._label[:7]) or run(s, *a, **k)
    )
    names = ["fine", "coarse", "sizes"]
    encoded = dict(zip(names, pipe.run(names, IMAGE), strict=True))
    assert ran == ["part-00"]
    for answer in pipe.run(None, encoded | POINTS), pipe.submit(encoded | POINTS).result():
        assert_same([run_model(segmenter(), IMAGE | POINTS)["masks"]], answer, 1e-5)
    assert ran[1:] == ["part-01", "part-02"] * 2


def test_what_is_missing_or_would_be_made_anew_is_named(pipe):
    with pytest.raises(InputError, match="needs 'points'"):
        pipe.run(["mixed"], IMAGE)
    with pytest.raises(InputError, match=r"'coarse' is fed, but part 0.* for '(fine|sizes)'"):
        pipe.run(None, IMAGE | POINTS | {"coarse": normal(3, 16)})
    with pytest.raises(InputError, match=r"'imag' in the feeds is not an input.*'image'"):
        pipe.run(["fine"], {"imag": normal(3, 16)})


def test_a_sequence_takes_no_boundary_tensor(tmp_path):
    plan = split_to_folder(fused_decoder(), tmp_path / "out", 2, verify=False).plan
    with Pipeline(tmp_path / "out") as pipe, pytest.raises(InputError, match="not an input"):
        pipe.sequence().run(None, step_feeds(pipe, [1], 0) | {plan.boundaries[0][0]: normal(1)})


@pytest.mark.parametrize("options", [{"n_parts": 2}, {"n_parts": 3, "relay": True}])
def test_a_later_part_is_sent_an_inputs_shape_and_not_the_input(tmp_path, options):
    split_to_folder(segmenter(), tmp_path / "out", **options)
    last = onnx.load(part_files(tmp_path / "out")[-1])
    assert "image" not in [port.name for port in last.graph.input]
    assert_chain_equals(segmenter(), tmp_path / "out", IMAGE | POINTS, 1e-6)


def test_a_single_tensor_still_crosses_where_that_is_asked():
    assert plan_split(segmenter(), cut_points=["both"], strategy="single").boundaries == (
        ("both",),
    )


def test_token_ids_are_fed_again_rather_than_measured():
    model = parse(
        """g (int64[n,s] ids) => (float[n,s,4] y) {
            e = Gather(table, ids)  h = MatMul(e, w)  sizes = Shape(ids)
            ones = ConstantOfShape(sizes)  z = Unsqueeze(ones, last)  y = Add(h, z) }""",
        table=(9, 4),
        w=(4, 4),
        last=np.int64([-1]),
    )
    assert plan_split(model, cut_points=["e"]).boundaries == (("e",),)
