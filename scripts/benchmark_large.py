#!/usr/bin/env python3
"""The time and memory that a large model takes to verify and to open, and its memory on GPUs.

MODEL is what `python -m tests.models.large llama DIR` wrote. `verify` splits it in four into PARTS.
`gpus` then runs those on the stand-in for CUDA, as `.ci/steps/cuda` sets that up. `opening` shows
what checksums cost, and is for the model `embedded`. Linux only.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from benchmark_split import anonymous_peak
from spread import with_spread

import onnxsplit

PARTS = 4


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["verify", "gpus", "opening"])
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("parts", metavar="PARTS", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--users", type=int, default=4)
    options = parser.parse_args()
    if options.what == "verify":
        verify(options.model, options.parts)
    elif options.what == "opening":
        opening(options.model, options.parts)
    else:
        gpus(options.model, options.parts, options.tokens, options.users)


if __name__ == "__main__":
    main()
