#!/usr/bin/env python3
"""The time and memory that a large model takes to verify and to open, and its memory on GPUs.

MODEL is what `python -m tests.models.large llama DIR` wrote. `verify` splits it in four into PARTS.
`gpus` then runs those on the stand-in for CUDA, as `.ci/steps/cuda` sets that up, and `load` runs
the model there in place. `host` is for the stand-in too, and for genai's float16 CUDA build of
SmolLM2. `opening` shows what checksums cost, and is for the model `embedded`. Linux only.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from benchmark_split import anonymous_peak
from spread import with_spread

import onnxsplit

PARTS, ROUNDS = 4, 60


def verify(model: Path, parts: Path) -> None:
    split = [sys.executable, "-m", "onnxsplit", model, "-n", PARTS, "-o", parts, "--force"]
    began = time.perf_counter()
    subprocess.run([*map(str, split), "-q", "--no-verify"], check=True)
    unverified, began = time.perf_counter() - began, time.perf_counter()
    peak = anonymous_peak([*split, "--verify"])
    seconds = time.perf_counter() - began
    heaviest = max(path.stat().st_size for path in parts.iterdir()) / 1e6
    print(f"{seconds:.0f} s, {seconds / unverified:.0f} times the {unverified:.0f} s unverified")
    print(f"{peak:.0f} MB of anonymous memory, {peak / heaviest:.2f} of the heaviest part")


def opening(model: Path, parts: Path) -> None:
    """Open the parts with and without checksums, in turn, and give the ratio of the times."""
    kinds = {
        "embedded": {},
        "data files": {"external_data": "always"},
        "lean": {"max_memory": "8GB"},
    }
    for kind, options in kinds.items():
        onnxsplit.split_to_folder(model, parts, PARTS, verify=False, force=True, **options)
        unchecked = (parts / "manifest.json").read_bytes()
        onnxsplit.verify_folder(parts)  # which records the checksums
        manifests, rounds = [unchecked, (parts / "manifest.json").read_bytes()], []
        os.sync()
        for number in range(15):
            seconds = [0.0, 0.0]
            for side in (0, 1) if number % 2 else (1, 0):
                (parts / "manifest.json").write_bytes(manifests[side])
                began = time.perf_counter()
                with onnxsplit.Pipeline(parts):
                    seconds[side] = time.perf_counter() - began
            rounds.append(seconds)
        plain = statistics.median(without for without, _ in rounds)
        ratios = with_spread(checked / without for without, checked in rounds)
        print(f"{kind}: {plain:.2f} s, {ratios}")


def gpus(model: Path, parts: Path, tokens: int, users: int) -> None:
    """Prefill a prompt for each user, decode for all together, and compare each GPU's peak."""
    cuda = ctypes.CDLL("libcudart.so.13")
    cuda.stand_in_peak.restype = ctypes.c_size_t
    # The users share the activations of one prompt, and each has a cache of its own.
    dims = {"batch": 1, "seq": tokens, "past": tokens * (users - 1)}
    plan = onnxsplit.plan_split(model, PARTS, dims=dims, estimate_for="cuda")

    def step(new: int, total: int) -> dict[str, np.ndarray]:
        ids, mask = np.ones((1, new), np.int64), np.ones((1, total), np.int64)
        return {"input_ids": ids, "attention_mask": mask}

    devices = [f"cuda:{gpu}" for gpu in range(PARTS)]
    with onnxsplit.Pipeline(parts, devices, threads=1, max_batch=users) as pipe:
        sequences = [pipe.sequence() for _ in range(users)]
        for sequence in sequences:
            sequence.run(["logits"], step(tokens, tokens))
        for total in range(tokens + 1, tokens + 17):
            for answer in [sequence.submit(["logits"], step(1, total)) for sequence in sequences]:
                answer.result()
    for gpu, part in enumerate(plan.parts):
        peak = cuda.stand_in_peak(gpu)
        figures = f"weights {part.size / 1e6:.0f} MB, estimate {part.memory / 1e6:.0f} MB"
        print(f"GPU {gpu}: {figures}, peak {peak / 1e6:.0f} MB, {peak / part.memory:.2f}")


def in_place(model: Path) -> None:
    """Load the model over GPUs that are filled unequally, generate, and count what is written."""

    def written() -> int:
        return int(Path("/proc/self/io").read_text().split("wchar: ")[1].split()[0])

    cuda = ctypes.CDLL("libcudart.so.13")
    cuda.stand_in_peak.restype = ctypes.c_size_t
    taken, before = [10e9, 12e9, 8e9, 11e9], written()
    for gpu, size in enumerate(taken):
        cuda.cudaSetDevice(gpu)
        cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(int(size)))
    with onnxsplit.load(model) as pipe, pipe.sequence(logits_to_keep=1) as sequence:
        for new in [32] + [1] * 16:
            sequence.run(["logits"], {"input_ids": np.ones((1, new), np.int64)})
        print(f"{pipe.plan}\n{sequence.length} tokens, {(written() - before) / 1e6:.2f} MB written")
    print("peaks:", *(f"{(cuda.stand_in_peak(k) - taken[k]) / 1e9:.2f} GB" for k in range(PARTS)))


def host_time(model: Path) -> None:
    """Compare a round of tokens on two GPUs with one session whose buffers stay bound.

    The stand-in's kernels take no time, so this is the host's share alone.
    """
    whole = onnxruntime.InferenceSession(model, providers=["CUDAExecutionProvider"])
    caches = [port for port in whole.get_inputs() if port.name.startswith("past")]

    def plain(users: int) -> float:
        binding, shape = whole.io_binding(), [users, caches[0].shape[1], 128, 64]
        for port in caches:
            buffer = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, np.float16, "cuda")
            binding.bind_ortvalue_input(port.name, buffer)
            binding.bind_ortvalue_output(port.name.replace("past_key_values", "present"), buffer)
        binding.bind_output("logits")
        began = time.process_time()
        for total in range(20, 20 + ROUNDS):
            binding.bind_cpu_input("input_ids", np.ones((users, 1), np.int64))
            binding.bind_cpu_input("attention_mask", np.ones((users, total), np.int64))
            whole.run_with_iobinding(binding)
        return time.process_time() - began

    def ours(users: int) -> float:
        sequences, moments = [pipe.sequence() for _ in range(users)], []
        for total in range(15, 20 + ROUNDS):
            moments.append(time.process_time())
            ids = np.ones((1, 1 if total > 15 else total), np.int64)
            feeds = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
            if users == 1:
                sequences[0].run(["logits"], feeds)
            for answer in [each.submit(["logits"], feeds) for each in sequences if users > 1]:
                answer.result()
        return time.process_time() - moments[-ROUNDS]

    with onnxsplit.load(model, ["cuda:0", "cuda:1"], threads=1, max_batch=16) as pipe:
        for users in (1, 16):
            pairs = [(ours(users), plain(users)) for _ in range(9)]
            each = statistics.median(own for own, _ in pairs) / ROUNDS * 1e3
            print(f"{users}: {each:.2f} ms, {with_spread(own / other for own, other in pairs)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["verify", "gpus", "load", "host", "opening"])
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("parts", metavar="PARTS", type=Path, nargs="?", default=Path("parts"))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--users", type=int, default=4)
    options = parser.parse_args()
    if options.what == "verify":
        verify(options.model, options.parts)
    elif options.what == "opening":
        opening(options.model, options.parts)
    elif options.what == "load":
        in_place(options.model)
    elif options.what == "host":
        host_time(options.model)
    else:
        gpus(options.model, options.parts, options.tokens, options.users)


if __name__ == "__main__":
    main()
