"""The `steps` check fails when it should, and a model that does not repeat itself does not."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxsplit import InputError, bench_folder, split_to_folder, verify_folder
from onnxsplit.ort.stage import Stage
from onnxsplit.run.decoder.forward import Forward

from ..models import stateful
from ..models.decoder import fused_decoder
from ..support import normal, parse, saved


def check_named(verification, name):
    return next((check for check in verification.checks if check.name == name), None)


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def split(tmp_path):
    def run(model, **options):
        path = saved(model, tmp_path / "model.onnx")
        return split_to_folder(path, tmp_path / "out", 2, **options).verification

    return run


def test_it_says_what_matched_and_what_is_proven(split):
    detail = check_named(split(stateful.grouped()), "steps").detail
    assert "5+1+1 tokens bit-identical to the model in a loop, and equal to its single" in detail
    assert (
        "proven: chunks, rewinding, rewinding within a step, decode batches, micro-batches"
        in detail
    )


def test_a_model_with_no_cache_has_no_such_check_but_its_rows_are_tried(split, tmp_path):
    model = parse("g (float[b,8] x) => (float[b,8] y) { h = MatMul(x, w)  y = Abs(h) }", w=(8, 8))
    assert check_named(split(model), "steps") is None
    proofs = json.loads((tmp_path / "out/manifest.json").read_text())["proofs"]
    assert list(proofs) == ["micro_batches"] and proofs["micro_batches"]["axes"] == {"y": 0}


def test_a_sequence_that_forgets_its_cache_fails(split, tmp_path, monkeypatch):
    split(stateful.summing())
    monkeypatch.setattr(Forward, "made", lambda self: {})
    check = check_named(verify_folder(tmp_path / "out"), "steps")
    assert check.status == "failed" and "in step 1 of a sequence" in check.detail


@pytest.mark.parametrize(
    ("way", "false"),
    [
        ("chunks", {"axes": {"y": 1}}),
        ("rewind_within_a_step", {}),
        ("micro_batches", {"axes": {"y": 0}}),
    ],
)
def test_a_way_of_running_that_the_manifest_falsely_allows_fails(split, tmp_path, way, false):
    split(stateful.summing("m = ReduceMean(e, both)  x = Sub(e, m)", both=np.int64([0, 1])))
    edit_manifest(tmp_path / "out", lambda manifest: manifest["proofs"].update({way: false}))
    check = check_named(verify_folder(tmp_path / "out"), "steps")
    assert check.status == "failed" and "the manifest allows" in check.detail


def test_a_limit_that_the_manifest_leaves_out_fails(split, tmp_path):
    mix = "all = Add(seen, new)  long = Greater(all, most)  far = Neg(e)  x = Where(long, far, e)"
    detail = check_named(split(stateful.summing(mix, most=np.int64(40))), "steps").detail
    assert "proven: chunks up to 39 tokens" in detail
    edit_manifest(tmp_path / "out", lambda manifest: manifest["proofs"]["chunks"].pop("longest"))
    assert "the manifest allows chunks" in str(verify_folder(tmp_path / "out"))


def test_verifying_later_records_the_proofs(split, tmp_path):
    split(stateful.summing(), verify=False)
    assert not json.loads((path := tmp_path / "out/manifest.json").read_text())["proofs"]
    assert verify_folder(tmp_path / "out").passed
    assert json.loads(path.read_text())["proofs"]["chunks"]["axes"]


def test_roles_that_do_not_fit_the_ports_are_damage(split, tmp_path):
    split(stateful.summing(), verify=False)
    edit_manifest(tmp_path / "out", lambda manifest: manifest["roles"]["inputs"][1].update(past=7))
    with pytest.raises(InputError, match="'held' has no axis 7"):
        verify_folder(tmp_path / "out")


def test_inputs_may_leave_out_the_caches(split, tmp_path):
    feeds = {"x0": normal(1, 3, 32), "valid": np.ones((1, 3), np.int64)}
    assert split(stateful.grouped(head_size="d"), inputs=feeds).passed
    assert verify_folder(tmp_path / "out", inputs=feeds).passed
    assert bench_folder(tmp_path / "out", inputs=feeds, seconds=0).latency > 0


@pytest.mark.parametrize("is_damaged", [False, True])
def test_what_the_model_does_not_repeat_is_named_and_the_rest_is_compared(
    split, tmp_path, monkeypatch, is_damaged
):
    """A random operator with another seed in each session stands for memory that nothing wrote."""
    seeds = itertools.count()
    reseeded = lambda *given: onnxruntime.set_seed(next(seeds)) or Stage(*given)  # noqa: E731
    monkeypatch.setattr("onnxsplit.verify.runs.Stage", reseeded)
    monkeypatch.setattr("onnxsplit.verify.runs.needs_seeds", lambda model: False)
    model = parse(
        """g (float[b,8] x) => (float[b,8] y, float[b,8] noise) {
            h = MatMul(x, w)  y = Abs(h)  noise = RandomNormalLike(h) }""",
        w=(8, 8),
    )
    split(model, verify=False)
    if is_damaged:
        monkeypatch.setattr("onnxsplit.verify.checker.check_contents", lambda *_: None)
        part = onnx.load(path := tmp_path / "out/part-00.onnx")
        part.graph.initializer[0].raw_data = normal(8, 8, seed=5).tobytes()
        onnx.save(part, path)
    check = check_named(verify_folder(tmp_path / "out"), "cpu")
    assert check.status == ("failed" if is_damaged else "passed")
    assert ("'y'" if is_damaged else "does not repeat, 'noise', was not compared") in check.detail


def test_static_parts_whose_caches_would_have_to_grow_are_verified_without_steps(tmp_path):
    path = saved(fused_decoder(), tmp_path / "m.onnx")
    dims = {"batch": 1, "seq": 1, "past": 5, "total": 6}
    verification = split_to_folder(path, tmp_path / "out", 2, fix_dims=True, dims=dims).verification
    assert verification.passed and "outgrows" in verification.checks[-1].detail
