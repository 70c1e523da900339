"""Optimum's decoder families run in pieces, well beyond a trial's lengths and their own windows:

python -m tests.models.optimum DIR
ONNXSPLIT_OPTIMUM=DIR pytest tests/end_to_end/test_optimum.py
"""

import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from onnxsplit import Pipeline, split_to_folder

from ..models.decoder import step_feeds
from ..models.optimum import FAMILIES, WORDS
from ..run.crowd import decode_batches
from ..support import assert_same, count_runs, held_up, session

if "ONNXSPLIT_OPTIMUM" not in os.environ:
    pytest.skip("runs under `.ci/run decoders`", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TEXTS = np.random.default_rng(0).integers(0, WORDS, (5, 90))
WITHOUT_POSITIONS = ["gemma", "gemma2"]
"""Their exports count the positions from the cache's length, which padding would change."""
WITHOUT_CHUNKS = ["mpt"]
"""Its bias moves with the length, by an amount that Softmax removes. No rule knows that."""


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    path = Path(os.environ["ONNXSPLIT_OPTIMUM"], request.param, "model.onnx")
    folder = tmp_path_factory.mktemp(request.param) / "out"
    assert split_to_folder(path, folder, 2).verification.passed
    whole = session(path)
    feeds = step_feeds(whole, TEXTS, 0)
    for port in (port for port in whole.get_inputs() if port.name not in feeds):
        shape = [len(TEXTS), *(dim if isinstance(dim, int) else 0 for dim in port.shape[1:])]
        feeds[port.name] = np.zeros(shape, np.float32)
    return request.param, folder, feeds, whole.run(["logits"], feeds)[0]


def test_micro_batches(family):
    _, folder, feeds, logits = family
    with Pipeline(folder, micro_batch=2) as pipe:
        runs = count_runs(pipe)
        assert_same([logits], pipe.run(["logits"], feeds), 1e-3)
    assert len(runs) == 3


def test_chunks_and_a_rewind(family):
    name, folder, _, logits = family
    warned = pytest.warns(match="not in chunks") if name in WITHOUT_CHUNKS else nullcontext()
    with Pipeline(folder) as pipe, pipe.sequence(chunk=16) as sequence, warned:
        assert_same(
            [logits[:1, :50]], sequence.run(["logits"], {"input_ids": TEXTS[:1, :50]}), 1e-3
        )
        sequence.run(["logits"], {"input_ids": TEXTS[1:2, :30]})
        sequence.rewind(kept := 50 if name in WITHOUT_CHUNKS else 33)
        (rest,) = sequence.run(["logits"], {"input_ids": TEXTS[:1, kept:]})
    assert_same(logits[:1, kept:], rest, 1e-3)


def test_decode_batches(family, monkeypatch):
    name, folder, _, logits = family
    lengths, seen = [1, 80, 22, 7, 50], decode_batches(monkeypatch)
    warned = pytest.warns(match="singly") if name in WITHOUT_POSITIONS else nullcontext()
    with Pipeline(folder, max_batch=8) as pipe, warned:
        users = [(pipe.sequence(), k, length) for k, length in enumerate(lengths)]
        for sequence, k, length in users:
            sequence.run(["logits"], {"input_ids": TEXTS[[k], :length]})
        for step in range(5):
            with held_up(pipe):
                answers = [
                    sequence.submit(["logits"], {"input_ids": TEXTS[[k], length + step, None]})
                    for sequence, k, length in users
                ]
            for (_, k, length), answer in zip(users, answers, strict=True):
                assert_same([logits[[k], length + step, None]], answer.result(), 1e-3)
    assert bool(seen) != (name in WITHOUT_POSITIONS)
