"""Today's decoder families, in steps, in chunks and rewound. They run where they were exported:

python -m tests.models.families DIR
ONNXSPLIT_FAMILIES=DIR pytest tests/end_to_end/test_families.py
"""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, split_to_folder

from ..models.decoder import step_feeds
from ..models.families import FAMILIES, WINDOW, WORDS
from ..run.crowd import decode_batches
from ..support import ROOT, assert_same, held_up, session

if "ONNXSPLIT_FAMILIES" not in os.environ:
    pytest.skip("runs under `.ci/run decoders`", allow_module_level=True)

TEXT = np.random.default_rng(0).integers(0, WORDS, 170)
WITH_STATES = ["lfm2", "qwen35"]


def single_pass(path, ids):
    """Return the whole model's logits. Its caches are empty, or else a window of zeros."""
    whole = session(path)
    feeds = step_feeds(whole, ids, 0)
    sizes = {"batch_size": 1, "past_sequence_length": 0, "kv_cache_dim": head_size(path)}
    for port in whole.get_inputs():
        shape = [dim if isinstance(dim, int) else sizes.get(dim, WINDOW) for dim in port.shape]
        feeds.setdefault(port.name, np.zeros(shape, np.float32))
    return whole.run(["logits"], feeds)[0]


def head_size(path):
    settings = FAMILIES[path.parent.name][1]
    return settings.get("text_config", settings).get("head_dim", 16)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    path = Path(os.environ["ONNXSPLIT_FAMILIES"], request.param, "model.onnx")
    folder = tmp_path_factory.mktemp(request.param) / "out"
    return path, folder, split_to_folder(path, folder, 3).verification


def test_it_is_verified_in_steps(family):
    _, _, verification = family
    steps = next(check for check in verification.checks if check.name == "steps")
    assert verification.passed and steps.status == "passed"
    assert "equal to its single pass; proven: chunks" in steps.detail


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("length", "chunk"), [(1, None), (170, 7), (85, 7)])
def test_steps_and_chunks_equal_the_single_pass(family, length, chunk):
    path, folder, _ = family
    with Pipeline(folder) as pipe, pipe.sequence(chunk=chunk) as sequence:
        feeds = (step_feeds(pipe, TEXT[k : k + length], k) for k in range(0, len(TEXT), length))
        logits = [sequence.run(["logits"], each)[0] for each in feeds]
    assert_same(single_pass(path, TEXT), np.concatenate(logits, 1), 1e-3)


@pytest.mark.parametrize("length", [20, WINDOW, 170])
def test_a_rewind_is_right_unless_a_state_or_a_full_window_forbids_it(family, length):
    path, folder, _ = family
    name, other = path.parent.name, np.concatenate([TEXT[:9], TEXT[: length - 9]])
    with Pipeline(folder) as pipe, pipe.sequence() as sequence:
        sequence.run(["logits"], step_feeds(pipe, other, 0))
        if name in WITH_STATES or (name == "gemma2" and length > WINDOW):
            with pytest.raises(InputError, match="window" if name == "gemma2" else "state"):
                sequence.rewind(9)
        else:
            sequence.rewind(9)
            (logits,) = sequence.run(["logits"], step_feeds(pipe, TEXT[9:], 9))
            assert_same(single_pass(path, TEXT)[:, 9:], logits, 1e-3)


@pytest.mark.filterwarnings("error")
def test_decode_batches_equal_the_single_pass(family, monkeypatch):
    path, folder, _ = family
    lengths, seen = [1, 7, WINDOW - 2, 40, 62, 100], decode_batches(monkeypatch)
    texts = [np.roll(TEXT, k) for k in range(len(lengths))]
    expected = [single_pass(path, text) for text in texts]
    with Pipeline(folder, max_batch=3) as pipe:
        sequences = [pipe.sequence() for _ in texts]
        for sequence, text, length in zip(sequences, texts, lengths, strict=True):
            sequence.run(["logits"], step_feeds(pipe, text[:length], 0))
        for absent in [None] * 3 + [*range(6)] * 2:
            with held_up(pipe):
                steps = {
                    k: sequences[k].submit(["logits"], step_feeds(pipe, texts[k][past], past))
                    for k, past in enumerate(lengths)
                    if k != absent
                }
            for k, step in steps.items():
                assert_same(expected[k][:, [lengths[k]]], step.result()[0], 1e-3)
                lengths[k] += 1
    assert max(seen) == 3


def test_the_command_needs_no_cache(family, cli, tmp_path):
    path, folder, _ = family
    np.savez(tmp_path / "in.npz", **step_feeds(session(path), TEXT[:9], 0))
    assert cli("run", folder, "--inputs", "in.npz", "-o", "out.npz")[0] == 0
    assert_same(single_pass(path, TEXT[:9]), np.load(tmp_path / "out.npz")["logits"], 1e-3)
    assert cli("verify", folder, "--inputs", "in.npz")[0] == 0


def test_the_example_generates_the_models_tokens(family):
    path, folder, _ = family
    generate = runpy.run_path(str(ROOT / "scripts/generate_text.py"))["generate"]
    with Pipeline(folder) as pipe:
        tokens = list(generate(pipe, TEXT[:5], 8))
    assert tokens == single_pass(path, [*TEXT[:5], *tokens[:-1]])[0, 4:].argmax(-1).tolist()
