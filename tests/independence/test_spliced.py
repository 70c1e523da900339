"""Whatever is spliced into a decoder, no way of running it in pieces gives a wrong answer.

`ONNXSPLIT_EXAMPLES=5000 pytest -s -m slow` runs more decoders. It then prints how many of the
ways that give the right answers were allowed.
"""

import os
import random
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, inspect_model, split_to_folder

from ..models.decoder import step_feeds
from ..models.spliced_decoder import WIDTH, WORDS, SplicedDecoder
from ..support import held_up, normal, session

EXAMPLES = int(os.environ.get("ONNXSPLIT_EXAMPLES", 0))
ROLES = {"voice": "fixed", "past_*": "cache:output=present_*,past=1"}


class Text:
    """One user's tokens, and the whole model's answers to them in a plain loop."""

    def __init__(self, whole, seed, rows=1):
        self.whole, self.random = whole, np.random.default_rng(seed)
        self.voice = normal(rows, WIDTH, seed=seed)
        self.caches = [np.zeros((rows, 0, WIDTH), np.float32)] * 2

    def step(self, new, ids=None):
        """Return a step's feeds, without the caches, and its logits."""
        ids = self.random.integers(0, WORDS, (len(self.voice), new)) if ids is None else ids
        feeds = step_feeds(self.whole, ids, self.caches[0].shape[1]) | {"voice": self.voice}
        self.before = {"past_0": self.caches[0], "past_1": self.caches[1]}
        logits, *self.caches = self.whole.run(None, feeds | self.before)
        return feeds, logits


def is_right(expected, actual):
    same = expected.shape == actual.shape
    return same and np.allclose(expected, actual, atol=2e-4 * abs(expected).max(), equal_nan=True)


def micro_batches(pipe, whole, draw):
    text = Text(whole, 0, rows=draw.choice([5, 18, 45]))
    if draw.random() < 0.5:
        text.step(draw.randint(1, 30))
    feeds, _ = text.step(draw.randint(1, 20))
    feeds |= text.before
    if draw.random() < 0.5:  # left padding
        width = feeds["attention_mask"].shape[1]
        padding = text.random.integers(0, width, (len(text.voice), 1))
        feeds["attention_mask"] = np.int64(np.arange(width) >= padding)
        feeds["position_ids"] = np.maximum(feeds["position_ids"] - padding, 0)
    yield whole.run(["logits"], feeds)[0], pipe.run(["logits"], feeds)[0]


def chunks(pipe, whole, draw):
    text = Text(whole, 1, rows=draw.choice([1, 1, 2]))
    with pipe.sequence(chunk=draw.choice([3, 8, 16])) as sequence:
        for new in (draw.randint(17, 70), draw.randint(17, 40), 1):
            feeds, logits = text.step(new)
            yield logits, sequence.run(["logits"], feeds)[0]


def rewinds(pipe, whole, draw):
    long, short, first = Text(whole, 2), Text(whole, 2), draw.randint(2, 50)
    kept = draw.choice([first, draw.randint(1, first - 1)])
    with pipe.sequence() as sequence:
        sequence.run(["logits"], prompt := long.step(first)[0])
        sequence.run(["logits"], long.step(draw.randint(1, 50))[0])
        sequence.rewind(kept)
        short.step(kept, prompt["input_ids"][:, :kept])
        feeds, logits = short.step(3)
        yield logits, sequence.run(["logits"], feeds)[0]


def decode_batches(pipe, whole, draw):
    texts = [Text(whole, 3 + k) for k in range(draw.choice([6, 20]))]
    sequences, longest = [pipe.sequence() for _ in texts], draw.choice([10, 40, 100])
    for text, sequence in zip(texts, sequences, strict=True):
        sequence.run(["logits"], text.step(draw.randint(1, longest))[0])
    for _ in range(3):
        steps = [text.step(1) for text in texts]
        with held_up(pipe):
            answers = [s.submit(["logits"], f) for s, (f, _) in zip(sequences, steps, strict=True)]
        for (_, logits), answer in zip(steps, answers, strict=True):
            yield logits, answer.result()[0]


DENIALS = {micro_batches: "a batch runs whole", chunks: "not in chunks", decode_batches: "singly"}


def outcome(way, pipe, whole, seed):
    """Tell whether the way was used, and whether all of its answers were right."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            pairs = list(way(pipe, whole, random.Random(seed)))
        except InputError as refusal:
            assert "cannot be rewound" in str(refusal)
            return False, True
    is_denied = any(DENIALS.get(way, "never") in str(each.message) for each in said)
    return not is_denied, all(is_right(*pair) for pair in pairs)


@pytest.mark.slow
@pytest.mark.timeout(0 if EXAMPLES else 300)
@pytest.mark.parametrize("half", range(2))
def test_no_answer_is_wrong_and_many_come_in_pieces(tmp_path, half):
    tally, seeds = Counter(), range(half, EXAMPLES or 40, 2)
    options = {"threads": 1, "micro_batch": 2, "max_batch": 32}
    for seed in seeds:
        decoder, folder = SplicedDecoder(seed), tmp_path / "out"
        split_to_folder(decoder.model, folder, 1 + seed % 3 // 2, roles=ROLES, verify=False)
        whole, denied = session(decoder.model, threads=1), []
        with Pipeline(folder, **options) as pipe:
            for way in (micro_batches, chunks, rewinds, decode_batches):
                is_used, are_right = outcome(way, pipe, whole, seed)
                assert are_right, f"seed {seed}, {way.__name__}:\n{decoder.text}"
                tally[way.__name__, "allowed"] += is_used
                denied += [] if is_used else [way]
        if EXAMPLES and denied:
            with Pipeline(folder, **options, assume_independent=True) as pipe:
                for way in denied:
                    is_used, are_right = outcome(way, pipe, whole, seed)
                    verdict = "right" if are_right else "wrong"
                    tally[way.__name__, f"denied, passes a trial, {verdict}"] += is_used
        shutil.rmtree(folder)
    print(*(f"\n{way}: {count} {what}" for (way, what), count in sorted(tally.items())))
    assert min(count for (_, what), count in tally.items() if what == "allowed") > len(seeds) / 8


@pytest.mark.parametrize("seed", [301, 776])
def test_a_slice_that_happens_to_be_as_long_as_the_batch_does_not_hide_it(seed):
    ids = inspect_model(SplicedDecoder(seed).model, roles=ROLES).roles.inputs[0]
    assert (ids.name, ids.batch, ids.tokens) == ("input_ids", 0, 1)
