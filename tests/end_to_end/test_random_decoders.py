"""Whatever a decoder is like, each answer in steps or pieces is the whole model's, or is refused.

`ONNXSPLIT_EXAMPLES=2000 pytest -s` runs more decoders, and prints what share was divided.
"""

import os
import random
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, split_to_folder

from ..models.random_decoder import WORDS, RandomDecoder
from ..support import assert_same, count_runs, held_up

EXAMPLES = int(os.environ.get("ONNXSPLIT_EXAMPLES", 40))


def in_a_loop(decoder, text, lengths, padding):
    """Return the last step's feeds, the caches before it, and its output."""
    caches, past = decoder.empty_caches(len(text)), 0
    for new in lengths:
        feeds, before = decoder.feeds(text[:, past : past + new], past, padding), caches
        y, caches = decoder.step(feeds, caches)
        past += new
    return feeds, before, y


def try_a_sequence(decoder, pipe, draw, text, padding, tally):
    chunk, lengths = draw.randint(1, 3), []

    def step(sequence, new):
        lengths.append(new)
        feeds, _, expected = in_a_loop(decoder, text, lengths, padding)
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            assert_same([expected], sequence.run(["y"], feeds), 1e-3)

    with pipe.sequence(decoder.states, chunk) as sequence:
        step(sequence, first := draw.randint(chunk + 1, 6))
        sequence.reset()  # any trial is over, so what runs from here on is the step's
        runs, lengths[:] = count_runs(pipe), []
        step(sequence, first)
        tally["chunks"] += len(runs) > 1
        for _ in range(2):
            step(sequence, draw.randint(1, 4))
        tally["steps"] += 1
        kept = draw.randint(padding + 1, sum(lengths) - 1)
        sequence.rewind(kept)
        while sum(lengths[:-1]) >= kept:
            lengths.pop()
        lengths[-1] -= sum(lengths) - kept
        text[:, kept:] = (text[:, kept:] + 1) % WORDS
        step(sequence, draw.randint(1, 3))
        tally["rewinds"] += 1


def try_micro_batches(decoder, folder, draw, padding, tally):
    size, lengths = draw.randint(1, 3), [draw.randint(2, 4) for _ in range(draw.randint(1, 2))]
    text = np.random.default_rng(size).integers(0, WORDS, (draw.randint(size + 1, 5), 8))
    feeds, caches, expected = in_a_loop(decoder, text, lengths, padding)
    with (
        Pipeline(folder, threads=1, micro_batch=size) as pipe,
        warnings.catch_warnings(record=True),
    ):
        warnings.simplefilter("always")
        assert_same([expected], pipe.run(["y"], feeds | caches), 1e-3)
        runs = count_runs(pipe)
        assert_same([expected], pipe.run(["y"], feeds | caches), 1e-3)
        tally["micro-batches"] += len(runs) > 1


def try_joining(decoder, folder, draw, tally):
    """Each of four users has a text of its own, and the lengths of its steps so far."""
    users = [
        (np.random.default_rng(k).integers(0, WORDS, (1, 12)), [draw.randint(1, 7)])
        for k in range(4)
    ]
    with Pipeline(folder, threads=1, max_batch=4) as pipe, warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        sequences = [pipe.sequence(decoder.states) for _ in users]
        for step in range(4):
            some = [k for k in range(4) if step != 2 or draw.random() < 0.7]
            loops = {k: in_a_loop(decoder, *users[k], 0) for k in some}
            runs = count_runs(pipe)
            with held_up(pipe):
                answers = {k: sequences[k].submit(["y"], loops[k][0]) for k in some}
            for k in some:
                assert_same([loops[k][2]], answers[k].result(), 1e-3)
                users[k][1].append(1)
        tally["joined steps"] += len(runs) < 4


def try_a_decoder(seed, folder, tally):
    decoder, draw = RandomDecoder(seed), random.Random(-seed)
    result = split_to_folder(decoder.model, folder, 2, verify=seed % 3 == 0)
    assert result.verification is None or result.verification.passed
    text = np.random.default_rng(seed).integers(0, WORDS, (draw.randint(1, 3), 20))
    padding = int(draw.random() < 0.15)
    with Pipeline(folder, threads=1) as pipe:
        try:
            try_a_sequence(decoder, pipe, draw, text, padding, tally)
        except InputError:
            tally["refusals"] += 1
    try:
        try_micro_batches(decoder, folder, draw, padding, tally)
    except InputError:
        tally["refusals"] += 1
    try_joining(decoder, folder, draw, tally)
    shutil.rmtree(folder)


@pytest.mark.slow
def test_each_answer_is_right_or_refused_and_many_are_divided(tmp_path):
    tally = Counter()
    for seed in range(EXAMPLES):
        try:
            try_a_decoder(seed, tmp_path / "out", tally)
        except Exception as error:
            pytest.fail(f"seed {seed}, {RandomDecoder(seed).design}: {error!r}")
    shares = {name: count / EXAMPLES for name, count in tally.items()}
    print(shares)
    assert shares["steps"] > 0.85 and shares["micro-batches"] > 0.6
    assert shares["chunks"] > 0.3 and shares["rewinds"] > 0.4
    assert shares["joined steps"] > 0.15
