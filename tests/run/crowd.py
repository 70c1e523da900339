"""Many users of one pipeline, each held to the whole model's single pass over its own text."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxsplit import RunError
from onnxsplit.run.chain import Chain

from ..models.decoder import step_feeds
from ..support import assert_same, held_up, session

WORDS, NO_WORD = 20, 999


class User:
    """A sequence of one of the decoders in tests/models/decoder.py, and its text so far."""

    def __init__(self, pipe, whole, prompt=(), chunk=None, tolerance=1e-4):
        self.pipe, self.whole, self.tolerance = pipe, whole, tolerance
        self.sequence, self.text = pipe.sequence(chunk=chunk), []
        if prompt:
            self.run(list(prompt))

    def feeds(self, ids):
        return step_feeds(self.pipe, ids, len(self.text))

    def submit(self, ids, names=("logits",)):
        return self.sequence.submit(names, self.feeds(ids))

    def run(self, ids):
        self.check(ids, self.sequence.run(["logits"], self.feeds(ids)))

    def check(self, ids, outputs):
        self.text += ids
        feeds = step_feeds(self.whole, self.text, 0)
        for port in self.whole.get_inputs():
            shape = [1, port.shape[1], 0, port.shape[-1]]
            feeds.setdefault(
                port.name, np.zeros(shape, np.float32) if "past" in port.name else None
            )
        logits, *presents = self.whole.run(None, feeds)
        expected = [logits[:, -len(ids) :], *presents][: len(outputs)]
        assert_same(expected, outputs, self.tolerance)

    def rewind(self, length):
        self.sequence.rewind(length)
        del self.text[length:]

    def close(self):
        self.sequence.__exit__(None, None, None)


def users_of(pipe, model, lengths, **options):
    whole = session(model, threads=1)
    prompts = [[(k + 3 * place) % WORDS for place in range(n)] for k, n in enumerate(lengths)]
    return [User(pipe, whole, prompt, **options) for prompt in prompts]


def together(users, names=("logits",)):
    """Have some users' next tokens wait at once, and check each answer."""
    tokens = [[(7 * len(user.text) + k) % WORDS] for k, user in enumerate(users)]
    with held_up(users[0].pipe):
        answers = [user.submit(ids, names) for user, ids in zip(users, tokens, strict=True)]
    for user, ids, answer in zip(users, tokens, answers, strict=True):
        user.check(ids, answer.result())


def decode_batches(monkeypatch):
    """Return a list that gains the rows of each one-token batch that a pipeline's workers start."""
    seen, advance = [], Chain.advance

    def spy(chain, stage, request):
        tokens = (request.values.get(name) for name in ("input_ids", "ids", "x0", "x"))
        rows, *others = next((each.shape for each in tokens if each is not None), (1,))
        if (
            threading.current_thread().name == "onnxsplit"
            and not stage
            and rows > 1
            and 1 in others
        ):
            seen.append(rows)
        advance(chain, stage, request)

    monkeypatch.setattr(Chain, "advance", spy)
    return seen


def mill_about(pipe, model, seed, threads=6, moves=60, tolerance=1e-4):
    """From several threads, open, step, rewind, fail and close at random."""
    whole = session(model, threads=1)

    def wander(number):
        draw, users = random.Random(f"{seed} {number}"), []

        def words(most):
            return [draw.randrange(WORDS) for _ in range(draw.randint(1, most))]

        for _ in range(moves):
            user, chance = draw.choice(users or [None]), draw.random()
            if user is None or (chance < 0.08 and len(users) < 3):
                prompt, chunk = words(draw.choice([3, 66])), draw.choice([None, 16])
                users.append(User(pipe, whole, prompt, chunk, tolerance))
            elif 0.08 < chance < 0.12 or len(user.text) > 150:
                users.remove(user)
                draw.choice([user.close, user.sequence.reset, lambda: None])()
            elif 0.12 < chance < 0.17:
                user.rewind(draw.randint(0, len(user.text)))
            elif 0.17 < chance < 0.22:
                is_on_a_gpu = not pipe.get_providers()[0].startswith("CPU")  # which checks no id
                bad = {"input_ids": np.array([[NO_WORD]], np.float32 if is_on_a_gpu else np.int64)}
                with pytest.raises(RunError, match="part-00"):
                    user.sequence.run(["logits"], user.feeds([0]) | bad)
            elif 0.22 < chance < 0.27:
                user.run(words(5))
            elif chance < 0.6:
                user.run(words(1))
            else:
                steps = [(each, words(1)) for each in users]
                names = draw.choice([["logits"]] * 4 + [None])
                answers = [each.submit(ids, names) for each, ids in steps]
                for (each, ids), answer in zip(steps, answers, strict=True):
                    each.check(ids, answer.result())

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(wander, range(threads)))
