#!/usr/bin/env python3
"""How much faster 16 users are served with `max_batch=16`, on two stages that share two threads.

DIR holds what `python -m tests.models.real DIR NAME` wrote. It needs onnxruntime-genai.
"""

import argparse
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime_genai as genai
from generate_text import generate
from spread import with_spread

import onnxsplit

Figures = dict[str, float]
Texts = list[list[int]]

USERS, MAX_BATCH, NEW_TOKENS, REQUESTS, CHUNK = 16, 16, 48, 48, 128
_RANDOM = np.random.default_rng(0)
PROMPTS = [_RANDOM.integers(1000, 20000, 16 + 7 * k).tolist() for k in range(USERS)]
ARRIVING = [
    (_RANDOM.integers(1000, 20000, _RANDOM.integers(8, 65)).tolist(), _RANDOM.integers(16, 97))
    for _ in range(REQUESTS)
]
PAUSES = _RANDOM.exponential(0.1, REQUESTS)


def decode(pipe: onnxsplit.Pipeline) -> tuple[float, Texts]:
    """Each user has a thread. The clock starts once all prompts have run."""
    began = []
    prompted = threading.Barrier(USERS, lambda: began.append(time.perf_counter()))

    def user(prompt: list[int]) -> list[int]:
        tokens = generate(pipe, prompt, 1 + NEW_TOKENS, CHUNK)
        first = next(tokens)
        prompted.wait()
        return [first, *tokens]

    with ThreadPoolExecutor(USERS) as users:
        texts = list(users.map(user, PROMPTS))
    return time.perf_counter() - began[0], texts


def serve(pipe: onnxsplit.Pipeline) -> tuple[float, Texts]:
    """Each user pauses, sends a prompt, reads the answer to its end, and so on."""

    def request(prompt_and_count: tuple[list[int], int], pause: float) -> list[int]:
        time.sleep(pause)
        return list(generate(pipe, *prompt_and_count, CHUNK))

    began = time.perf_counter()
    with ThreadPoolExecutor(USERS) as users:
        texts = list(users.map(request, ARRIVING, PAUSES))
    return time.perf_counter() - began, texts


def decode_in_genai(folder: Path) -> float:
    """The whole model takes all users as one batch, on two threads."""
    config, longest = genai.Config(str(folder)), max(map(len, PROMPTS))
    config.overlay(
        json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 2}}}})
    )
    model = genai.Model(config)
    padding = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    parameters, length = genai.GeneratorParams(model), longest + NEW_TOKENS + 2
    parameters.set_search_options(batch_size=USERS, min_length=length, max_length=length)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.int32([p + [padding] * (longest - len(p)) for p in PROMPTS]))

    def moments() -> Iterator[float]:
        while True:
            generator.generate_next_token()
            yield time.perf_counter()

    first, *_, last = islice(moments(), 1 + NEW_TOKENS)
    return last - first


def compare(way: Callable[..., tuple[float, Texts]], model: Path, parts: Path) -> Figures:
    seconds, texts = {}, {}
    for max_batch in (None, MAX_BATCH):
        with onnxsplit.Pipeline(parts, threads=2, max_batch=max_batch) as pipe:
            list(generate(pipe, PROMPTS[0], 2))  # a warm-up
            seconds[max_batch], texts[max_batch] = way(pipe)
    same = sum(one == other for one, other in zip(*texts.values(), strict=True))
    figures = {"over single steps": seconds[None] / seconds[MAX_BATCH]}
    if way is decode and (model.parent / "genai_config.json").exists():
        figures["over genai"] = decode_in_genai(model.parent) / seconds[MAX_BATCH]
    return figures | {"share of texts that are the same": same / len(texts[None])}


CASES = [*((decode, f"smollm2-{kind}") for kind in ("gqa", "kv", "int4")), (serve, "smollm2-gqa")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("only", nargs="*", help="some of the measures and models")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        for way, name in CASES:
            if {way.__name__, name}.issuperset(options.only):
                model, parts = options.folder / name / "model.onnx", Path(scratch, "out")
                onnxsplit.split_to_folder(model, parts, 2, force=True)
                repeats = [compare(way, model, parts) for _ in range(options.repeats)]
                found = (f"{key} {with_spread(r[key] for r in repeats)}" for key in repeats[0])
                print(f"{way.__name__} {name}: {', '.join(found)}", flush=True)


if __name__ == "__main__":
    main()
