"""Whoever runs a folder believes its manifest, so a false one, or a fault of ours, must fail."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnxsplit import VerificationError, split_to_folder, verify_folder
from onnxsplit.api import split

from ..models.decoder import causal_decoder, fused_decoder
from ..support import parse, saved


def skipping():
    """The last layer reads the input, the first layer's output and an overridable weight."""
    return parse(
        """g (float[b,8] x, float[8] shift) => (float[b,8] y) {
            a = MatMul(x, u)  c = MatMul(a, v)  d = MatMul(c, w)  y = Sum(d, a, x, shift) }""",
        **dict.fromkeys("uvw", (8, 8)),
        shift=(8,),
    )


def verdict(tmp_path, model, falsify, n_parts=3, **options):
    """Split a model rightly, change the manifest, and return why the folder then fails."""
    out = tmp_path / "out"
    split_to_folder(saved(model, tmp_path / "m.onnx"), out, n_parts, verify=False, **options)
    manifest = json.loads((out / "manifest.json").read_text())
    falsify(manifest)
    (out / "manifest.json").write_text(json.dumps(manifest))
    verification = verify_folder(out)
    assert verification.failed, verification
    return str(verification)


def test_a_part_that_no_longer_takes_an_overridable_weight(tmp_path):
    def drop_the_input(manifest):
        entry = manifest["parts"][-1]
        part = onnx.load(path := tmp_path / "out" / entry["files"][0])
        part.graph.input.remove(next(port for port in part.graph.input if port.name == "shift"))
        entry["inputs"] = [port for port in entry["inputs"] if port["name"] != "shift"]
        entry["size"] = saved(part, path).stat().st_size

    assert "would ignore a feed" in verdict(tmp_path, skipping(), drop_the_input)


@pytest.mark.parametrize(("relay", "words"), [(False, "does not emit"), (True, "do not relay")])
def test_a_false_relay(tmp_path, relay, words):
    assert words in verdict(tmp_path, skipping(), lambda m: m.update(relay=not relay), relay=relay)


def first_cache(**claims):
    return lambda manifest: manifest["roles"]["inputs"][2].update(claims)


def role(among, index, **claims):
    return lambda manifest: manifest["roles"][among][index].update(claims)


def without_caches(manifest):
    for each in manifest["roles"]["inputs"][2:]:
        each.update(kind="data", output=None, past=None)


def roles(**claims):
    return lambda manifest: manifest["roles"].update(claims)


@pytest.mark.parametrize(
    ("make", "falsify", "words"),
    [
        (fused_decoder, first_cache(shape=["batch", 2, 1, 16]), "starts with the shape"),
        (fused_decoder, first_cache(shape=["batch", 2, "past", 8]), "starts with the shape"),
        (causal_decoder, role("inputs", -1, in_place=True), "can be extended in place"),
        (fused_decoder, roles(tolerance=0.5), "may move by 0.5"),
        (fused_decoder, role("inputs", 0, limit=5), "the limit of 'input_ids' is 5"),
        (fused_decoder, role("inputs", 1, kind="data"), "the kind of 'attention_mask'"),
        (fused_decoder, role("outputs", 0, batch=1, tokens=0), "the batch of 'logits' is 1"),
        (fused_decoder, without_caches, "the kind of 'past_0_key'"),
        (skipping, lambda manifest: manifest["parts"][1].update(size=7), "another size"),
    ],
)
def test_a_false_claim(tmp_path, make, falsify, words):
    assert words in verdict(tmp_path, make(), falsify)


def planning_otherwise(monkeypatch, change):
    """Inject a fault: the planner gets another goal and workload than the caller gave."""
    plan = split.plan_model
    monkeypatch.setattr(split, "plan_model", lambda source, *rest: plan(source, *change(*rest)))


@pytest.mark.parametrize("relay", [False, True])
def test_parts_that_are_not_wired_as_was_asked(tmp_path, monkeypatch, relay):
    planning_otherwise(monkeypatch, lambda goal, work: (replace(goal, relay=not relay), work))
    with pytest.raises(VerificationError, match="not wired as `relay` asks"):
        split_to_folder(skipping(), tmp_path / "out", 3, relay=relay)


@pytest.mark.parametrize("sizes", [{"dims": {"b": 3}}, {"inputs": {"x": np.ones((3, 8), "f")}}])
def test_parts_that_are_fixed_at_other_sizes(tmp_path, monkeypatch, sizes):
    def with_four_rows(goal, workload):
        return goal, replace(workload, dims={"b": 4}, inputs=None)

    planning_otherwise(monkeypatch, with_four_rows)
    with pytest.raises(VerificationError, match="fixed at 3, and is 4"):
        split_to_folder(skipping(), tmp_path / "out", 2, fix_dims=True, **sizes)
