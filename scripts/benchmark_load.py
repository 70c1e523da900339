#!/usr/bin/env python3
"""From a cold process to the first answer: `onnxsplit.load` beside a plain onnxruntime session.

Each MODEL has its feeds beside it, as tests/models writes them. Linux only.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from spread import with_spread

OPEN = {
    "plain": "import onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1])",
    "load": "import onnxsplit; session = onnxsplit.load(sys.argv[1])",
}
PROGRAM = """
import os, sys, numpy
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
{}
session.run(None, dict(numpy.load(sys.argv[2])))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
os._exit(0)
"""


def first_answer(way: str, model: Path) -> tuple[float, float]:
    """Return the seconds that a new process takes, and its peak resident memory in MB."""
    program, feeds = PROGRAM.format(OPEN[way]), model.with_suffix(".inputs.npz")
    began = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", program, model, feeds])
    return time.perf_counter() - began, int(peak) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", metavar="MODEL", type=Path, nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for model in options.models:
        first_answer("plain", model)  # which warms the page cache
        pairs = [[first_answer(way, model) for way in OPEN] for _ in range(options.repeats)]
        for place, unit in enumerate(["s", "MB"]):
            plain = statistics.median(theirs[place] for theirs, _ in pairs)
            more = with_spread(ours[place] - theirs[place] for theirs, ours in pairs)
            ratio = with_spread(ours[place] / theirs[place] for theirs, ours in pairs)
            print(f"{model}: plain {plain:.2f} {unit}; load takes {more} more, {ratio} times that")


if __name__ == "__main__":
    main()
