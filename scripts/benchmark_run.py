#!/usr/bin/env python3
"""How well planned parts run: latency, throughput, overlap within a request, evenness and memory.

DIR holds what `python -m tests.models.real DIR NAME` wrote. The whole model runs in a plain
onnxruntime session with default options, in turn with the parts. Linux only.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from spread import with_spread

import onnxsplit

Feeds = dict[str, Any]
Figures = dict[str, float]

CHUNK, NEW_TOKENS = 128, 32


def feeds_for(model: Path, batch: int = 1, length: int = 128) -> Feeds:
    feeds = dict(np.load(model.with_suffix(".inputs.npz")))
    if "pixel_values" in feeds:
        return {"pixel_values": feeds["pixel_values"].repeat(batch, 0)}
    if "attention_mask" not in feeds:
        return feeds
    caches = {name: value[:1].repeat(batch, 0) for name, value in feeds.items() if "past" in name}
    past = next((cache.shape[2] for cache in caches.values()), 0)
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    step = {
        "input_ids": ids,
        "token_type_ids": 0 * ids,
        "position_ids": 0 * ids + past + np.arange(length),
        "attention_mask": np.ones((batch, past + length), np.int64),
    }
    return caches | {name: value for name, value in step.items() if name in feeds}


def session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def in_turn(calls: list[Callable[[], object]], rounds: int, repeat: int = 2) -> list[float]:
    """Return each call's time over the first one's, as the median of the rounds' ratios."""
    ratios = []
    for _ in range(rounds):
        times = []
        for call in calls:
            time.sleep(0.02)  # the last call's threads stop spinning
            times.append(min(timeit.repeat(call, number=1, repeat=repeat)))
        ratios.append([seconds / times[0] for seconds in times])
    return [statistics.median(column) for column in zip(*ratios, strict=True)]


def latency(
    model: Path, out: Path, n_parts: int, sliced: bool = False, length: int = 128
) -> Figures:
    feeds, ratios = feeds_for(model, length=length), {}
    onnxsplit.split_to_folder(model, out, n_parts, slice=sliced, verify=False, force=True)
    for threads in (1, 2):
        whole = session(model, threads)
        with onnxsplit.Pipeline(out, threads=threads) as pipe:
            _, ratio = in_turn([partial(each.run, None, feeds) for each in (whole, pipe)], 25)
        ratios[f"with {threads} threads"] = ratio
    return ratios


def throughput(model: Path, out: Path, balance: str) -> Figures:
    """Two whole models, one on each core, show the most that this machine can give."""
    feeds, whole = feeds_for(model), session(model, 1)
    options = {"balance": balance, "inputs": feeds, "verify": False, "force": True}
    onnxsplit.split_to_folder(model, out, 2, **options)
    run, requests, rounds = partial(whole.run, None), [feeds] * 20, []
    with onnxsplit.Pipeline(out, threads=1) as pipe, ThreadPoolExecutor(2) as both_cores:
        for _ in range(5):
            ways = partial(map, run), pipe.map, partial(both_cores.map, run)
            alone, piped, doubled = (steady_seconds(way(requests)) for way in ways)
            rounds.append((alone / piped, alone / doubled))
    ours, ceiling = map(statistics.median, zip(*rounds, strict=True))
    return {"pipeline": ours, "two models": ceiling}


def steady_seconds(results: Iterable[object]) -> float:
    """Time a stream without its first and last results, when a core is idle."""
    arrivals = [time.perf_counter() for _ in results]
    return arrivals[-3] - arrivals[1]


def gain(
    model: Path,
    whole: Callable[[Any], object],
    ours: Callable[[], object],
    rounds: int,
    halved: Callable[[Any], object] | None = None,
) -> Figures:
    """Return speed-ups over the model on one thread: ours, and onnxruntime's on two threads.

    `halved` does half the work on each core, which shows the most that the machine can give.
    """
    one, two = (session(model, threads) for threads in (1, 2))
    calls = {"pipeline": ours, "two threads": partial(whole, two)}
    calls |= {"two models": partial(halved, one)} if halved else {}
    _, *times = in_turn([partial(whole, one), *calls.values()], rounds, repeat=1)
    return {name: 1 / time for name, time in zip(calls, times, strict=True)}


def two_stages(model: Path, out: Path, feeds: Feeds, **options: Any) -> onnxsplit.Pipeline:
    onnxsplit.split_to_folder(model, out, 2, balance="time", inputs=feeds, verify=False, force=True)
    return onnxsplit.Pipeline(out, threads=1, **options)


def check(expected: Any, found: Any) -> None:
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
    np.testing.assert_array_equal(found.argmax(-1), expected.argmax(-1))


def one_batch(model: Path, out: Path) -> Figures:
    feeds = {"pixel_values": np.random.default_rng(0).standard_normal((16, 3, 224, 224), "f")}
    halves = [{"pixel_values": half} for half in np.split(feeds["pixel_values"], 2)]

    def halved(whole: Any) -> None:
        with ThreadPoolExecutor(2) as both_cores:
            list(both_cores.map(partial(whole.run, None), halves))

    with two_stages(model, out, feeds_for(model), micro_batch=1) as pipe:
        check(session(model, 2).run(None, feeds)[0], pipe.run(None, feeds)[0])
        return gain(
            model, lambda whole: whole.run(None, feeds), partial(pipe.run, None, feeds), 9, halved
        )


def step(model: Path, past: int, new: int, caches: bool = True) -> Feeds:
    """Return a decoder's feeds for some new tokens, with random caches or with none."""
    feeds, random = feeds_for(model, length=new), np.random.default_rng(0)
    cache = random.standard_normal((1, 3, past, 64), "f")
    held = {name: cache.copy() for name in feeds if "past" in name and caches}
    given = {"attention_mask": np.ones((1, past + new), np.int64)}
    given |= {"position_ids": past + np.arange(new)[None], "input_ids": feeds["input_ids"]}
    return held | {name: value for name, value in given.items() if name in feeds}


def one_prompt(model: Path, out: Path) -> Figures:
    feeds = step(model, 0, 1000)
    with two_stages(model, out, step(model, 500, CHUNK)) as pipe:

        def chunked() -> Any:
            with pipe.sequence(chunk=CHUNK) as sequence:
                return sequence.run(["logits"], feeds)[0]

        check(session(model, 2).run(["logits"], feeds)[0], chunked())
        return gain(model, lambda whole: whole.run(["logits"], feeds), chunked, 5)


def four_sequences(model: Path, out: Path) -> Figures:
    """Each generates greedily from a context of 128, and one thread drives them all."""
    start = step(model, 128, 1)
    masks = [step(model, 128 + k, 1, False) for k in range(NEW_TOKENS)]
    tokens: dict[str, list[list[int]]] = {}

    def generate(whole: Any, first: int) -> list[int]:
        made, caches = [first], {name: value for name, value in start.items() if "past" in name}
        for mask in masks:
            logits, *presents = whole.run(None, caches | mask | {"input_ids": [made[-1:]]})
            caches = dict(zip(caches, presents, strict=True))
            made.append(int(logits.argmax()))
        return made

    def whole_model(whole: Any, threads: int = 1) -> None:
        with ThreadPoolExecutor(threads) as pool:
            tokens["model"] = list(pool.map(partial(generate, whole), range(1000, 1004)))

    def piped() -> None:
        tokens["ours"] = [[first] for first in range(1000, 1004)]
        with ExitStack() as stack:
            rows = [(stack.enter_context(pipe.sequence()), made) for made in tokens["ours"]]
            steps = [seq.submit(["logits"], start | {"input_ids": [made]}) for seq, made in rows]
            for mask in [*masks[1:], None]:
                for k, (sequence, made) in enumerate(rows):
                    made.append(int(steps[k].result()[0].argmax()))
                    if mask:
                        steps[k] = sequence.submit(["logits"], mask | {"input_ids": [made[-1:]]})

    with two_stages(model, out, start) as pipe:
        figures = gain(model, whole_model, piped, 3, partial(whole_model, threads=2))
    assert tokens["ours"] == tokens["model"]
    return figures


def one_token(model: Path, out: Path) -> Figures:
    feeds, new = step(model, 4000, 1), step(model, 4000, 1, caches=False)
    with two_stages(model, out, feeds) as pipe, pipe.sequence() as sequence:

        def again() -> Any:
            sequence.rewind(4000)
            return sequence.run(["logits"], new)[0]

        sequence.run(["logits"], feeds)
        check(session(model, 2).run(["logits"], feeds)[0], again())
        _, ours = in_turn([with_shared_buffers(session(model, 1), feeds), again], 31, repeat=1)
        figures = gain(model, lambda whole: whole.run(None, feeds), again, 31)
    return figures | {"over shared buffers": 1 / ours}


def with_shared_buffers(whole: onnxruntime.InferenceSession, feeds: Feeds) -> Callable[[], object]:
    """Bind one buffer as each cache's past and present, as onnxruntime-genai does."""
    binding, buffers = whole.io_binding(), []
    binding.bind_output("logits")
    for name, value in feeds.items():
        room = np.pad(value, [(0, 0), (0, 0), (0, 96), (0, 0)]) if "past" in name else value
        buffers.append(onnxruntime.OrtValue.ortvalue_from_numpy(room))
        binding.bind_ortvalue_input(name, buffers[-1])
        if "past" in name:
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffers[-1])
    return lambda: (whole.run_with_iobinding(binding), buffers)


def with_inputs(files: list[Path], feeds: Feeds) -> list[tuple[Path, Feeds]]:
    values, parts = dict(feeds), []
    for path in (file for file in files if file.suffix == ".onnx"):
        part = session(path, 2)
        parts.append((path, {port.name: values[port.name] for port in part.get_inputs()}))
        values.update(
            zip((o.name for o in part.get_outputs()), part.run(None, parts[-1][1]), strict=True)
        )
    return parts


def evenness(model: Path, out: Path) -> Figures:
    feeds = feeds_for(model)
    result = onnxsplit.split_to_folder(
        model, out, 4, balance="time", inputs=feeds, verify=False, force=True
    )
    calls = [
        partial(session(path, 1).run, None, given)
        for path, given in with_inputs(result.files, feeds)
    ]
    times = in_turn(calls, 7)
    return {"slowest part over the mean": max(times) / statistics.mean(times)}


def status_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


def resident_peak(folder: Path, feeds: Feeds) -> int:
    """Return how far opening a pipeline and a few runs raise this process's peak memory."""
    pipeline = onnxsplit.Pipeline
    before = status_bytes("VmRSS") - sum(value.nbytes for value in feeds.values())
    with pipeline(folder, threads=1) as pipe:
        for _ in range(3):
            pipe.run(None, feeds)
    return status_bytes("VmHWM") - before


def memory(model: Path, out: Path, cap: str, batch: int = 1, length: int = 128) -> Figures:
    feeds, free = feeds_for(model, batch, length), out.with_name("free")
    options = {"inputs": feeds, "verify": False, "force": True}
    plan = onnxsplit.split_to_folder(model, out, max_memory=cap, **options).plan
    onnxsplit.split_to_folder(model, free, cut_points=plan.boundaries, **options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        peak = fresh.submit(resident_peak, out, feeds).result()
    with onnxsplit.Pipeline(free, threads=1) as default, onnxsplit.Pipeline(out, threads=1) as lean:
        _, slower = in_turn([partial(each.run, None, feeds) for each in (default, lean)], 3)
    estimate = sum(part.memory for part in plan.parts)
    return {"peak over estimate": peak / estimate, "latency over default sessions": slower}


def command_peak(*command: object) -> float:
    """Return the megabytes that a Python program, with all that it imports, holds at most."""
    program = (
        "import runpy, sys; name = sys.argv.pop(1); run = runpy.run_path if name.endswith('.py') "
        "else runpy.run_module\ntry: run(name, run_name='__main__')\n"
        "except SystemExit as end: assert not end.code\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, *map(str, command)])
    return int(printed.split()[-1]) * 1024e-6


def one_part_at_a_time(model: Path, out: Path) -> Figures:
    samples, boards, outputs = (out.with_name(name) for name in ("samples", "boards", "outputs"))
    onnxsplit.split_to_folder(model, out, 6, verify=False, force=True)
    onnxsplit.export_folder(out, boards, to="boards", force=True)
    samples.mkdir(exist_ok=True)
    for number in range(16):
        np.savez(samples / f"{number}.npz", **feeds_for(model))
    run = ["onnxsplit", "run", out, "--inputs", samples, "-o", outputs]
    return {
        "MB for run": command_peak(*run),
        "MB for run.py": command_peak(boards / "run.py", samples, outputs),
        "MB with all parts open": command_peak(*run, "--micro-batch", 1),
    }


CASES: list[tuple[Callable[..., Figures], str, dict[str, Any]]] = [
    *((latency, name, {"n_parts": 4}) for name in ("resnet50", "minilm")),
    (latency, "minilm", {"n_parts": 4, "sliced": True}),
    (latency, "minilm-int8", {"n_parts": 8, "sliced": True}),
    *(
        (latency, name, {"n_parts": 8, "sliced": True, "length": 8})
        for name in ("smollm2-kv", "smollm2-gqa")
    ),
    *((throughput, "resnet50", {"balance": balance}) for balance in ("size", "flops", "time")),
    *((throughput, "piper", {"balance": balance}) for balance in ("size", "time")),
    (one_batch, "resnet50", {}),
    *((one_prompt, name, {}) for name in ("smollm2-gqa", "smollm2-kv")),
    *((measure, "smollm2-gqa", {}) for measure in (four_sequences, one_token)),
    *((evenness, name, {}) for name in ("resnet50", "kokoro", "piper")),
    (memory, "resnet50", {"cap": "80MB"}),
    (memory, "resnet50", {"cap": "300MB", "batch": 16}),
    (memory, "minilm", {"cap": "60MB"}),
    (memory, "minilm", {"cap": "200MB", "batch": 8, "length": 256}),
    *((memory, name, {"cap": "300MB"}) for name in ("smollm2-kv", "smollm2-gqa")),
    (memory, "smollm2-int4", {"cap": "100MB"}),
    (one_part_at_a_time, "vit", {}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("only", nargs="*", help="the names of some of the measures")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        for measure, name, arguments in CASES:
            if measure.__name__ in options.only or not options.only:
                model, out = options.folder / name / "model.onnx", Path(scratch, "out")
                repeats = [measure(model, out, **arguments) for _ in range(options.repeats)]
                found = ", ".join(
                    f"{key} {with_spread(each[key] for each in repeats)}" for key in repeats[0]
                )
                print(f"{measure.__name__} {name} {arguments}: {found}", flush=True)


if __name__ == "__main__":
    main()
