#!/usr/bin/env python3
"""Time and peak memory of splitting in four, beside a baseline and other tools.

Each figure is that of a whole process. DIR holds what `python -m tests.models.large NAME DIR` and
`python -m tests.models.real DIR NAME` wrote. The peers need ssp4onnx and onnx-ir. Linux only.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from spread import with_spread

LARGE = ["decoder", "embedded", "branches", "encoders", "repeats", "deep"]
REAL = ["minilm", "kokoro", "piper", "resnet50", "smollm2-kv", "smollm2-gqa"]

ROUND_TRIP = """
import sys, onnx
model = onnx.load(sys.argv[1])
if sys.argv[1].endswith("deep.onnx"):
    model = onnx.shape_inference.infer_shapes(model)
onnx.save(model, sys.argv[2] + "/model.onnx")
"""
OUR_CUTS = """
import json, sys
source, out, manifest = sys.argv[1:]
cuts = [
    [[port["name"] for port in part[side]] for side in ("inputs", "outputs")]
    for part in json.load(open(manifest))["parts"]
]
"""
EXTRACT_MODEL = f"""{OUR_CUTS}
import onnx.utils
for index, names in enumerate(cuts):
    onnx.utils.extract_model(source, f"{{out}}/{{index}}.onnx", *names, check_model=False)
"""
ONNX_IR = f"""{OUR_CUTS}
import os, onnx_ir as ir
model = ir.load(source)
for index, names in enumerate(cuts):
    part = ir.Model(ir.convenience.extract(model.graph, *names), ir_version=model.ir_version)
    data = f"{{index}}.data" if os.path.exists(source + ".data") else None
    ir.save(part, f"{{out}}/{{index}}.onnx", external_data=data)
"""


class Run(NamedTuple):
    seconds: float
    peak_megabytes: float
    fault: str


def measure(command: list[object], out: Path, limit: float) -> Run:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    os.sync()  # an earlier run's writes must not slow this one
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command)), **quiet)
    timer = threading.Timer(limit, process.kill)
    timer.start()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    timer.cancel()
    fault = f"over {limit:g} s" if seconds >= limit else "failed" if status else ""
    return Run(seconds, usage.ru_maxrss * 1024 / 1e6, fault)


def side_by_side(commands: list[list[object]], out: Path, repeats: int) -> list[list[Run]]:
    """Alternate the commands, and return each one's runs."""
    rounds = [[measure(command, out, 600) for command in commands] for _ in range(repeats)]
    if any(run.fault for runs in rounds for run in runs):
        sys.exit(f"one of these failed: {commands}")
    return [list(runs) for runs in zip(*rounds, strict=True)]


def ratio(runs: list[Run], baseline: list[Run]) -> str:
    return with_spread(a.seconds / b.seconds for a, b in zip(runs, baseline, strict=True))


def split_command(model: Path, out: Path, n_parts: int = 4) -> list[object]:
    flags = ["--no-verify", *["--dedupe"] * (model.stem == "repeats")]
    return [sys.executable, "-m", "onnxsplit", model, "-n", n_parts, "-o", out, *flags]


def compare(name: str, model: Path, scratch: Path, options: argparse.Namespace) -> str:
    out, files = scratch / "out", sorted(model.parent.glob(f"{model.name}*"))
    baseline = (
        ["cp", *files, out] if len(files) > 1 else [sys.executable, "-c", ROUND_TRIP, model, out]
    )
    measure(baseline, out, 600)  # fills the page cache
    base, ours = side_by_side([baseline, split_command(model, out)], out, options.repeats)
    written = sum(path.stat().st_size for path in out.iterdir()) / 1e6
    row = (
        f"{name:<12} {'cp' if len(files) > 1 else 'round trip':<10} "
        f" {statistics.median(run.seconds for run in base):6.2f} s {ratio(ours, base)}"
        f" {max(run.peak_megabytes for run in ours):5.0f} MB {written:6.0f} MB"
    )
    manifest = shutil.copy(out / "manifest.json", scratch)
    quarter = f"{sum(path.stat().st_size for path in files) // 4_000_000 + 1}MB"
    peers = [
        [sys.executable, "-m", "ssp4onnx", "-i", model, "-o", out, "-s", quarter, "-n"],
        *([sys.executable, "-c", code, model, out, manifest] for code in (EXTRACT_MODEL, ONNX_IR)),
    ]
    for command in peers if options.peer_limit else ():
        runs = [measure(command, out, options.peer_limit)]
        while len(runs) < options.repeats and not runs[-1].fault:
            runs.append(measure(command, out, options.peer_limit))
        row += f" {runs[-1].fault or ratio(runs, ours):>18}"
    return row


def scaling(folder: Path, scratch: Path, options: argparse.Namespace) -> None:
    out = scratch / "out"
    if "deep" in options.names:
        build = [sys.executable, "-m", "tests.models.large", "deep", scratch, "0.1"]
        subprocess.run(build, check=True, cwd=Path(__file__).parent.parent)
        commands = [split_command(place / "deep.onnx", out) for place in (scratch, folder)]
        tenth, whole = side_by_side(commands, out, options.repeats)
        print(f"deep over a tenth of it: {ratio(whole, tenth)}")
    if "decoder" in options.names:
        commands = [split_command(folder / "decoder.onnx", out, count) for count in (4, 64)]
        few, many = side_by_side(commands, out, options.repeats)
        print(f"decoder, -n 64 over -n 4: {ratio(many, few)}")
        peak = anonymous_peak([sys.executable, "-m", "onnxsplit", "verify", "-q", out])
        print(f"decoder, verify: {peak:.0f} MB of anonymous memory")


def anonymous_peak(command: list[object]) -> float:
    process, peak = subprocess.Popen(list(map(str, command))), 0
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
        time.sleep(0.005)
    if process.returncode:
        sys.exit(f"this failed: {command}")
    return peak * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("names", nargs="*", default=LARGE + REAL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--peer-limit", type=float, default=30, help="in seconds; 0 skips the peers"
    )
    options = parser.parse_args()
    folder = options.folder.absolute()
    print(
        "model, baseline, ours over it, peak, written; over ours: ssp4onnx, extract_model, onnx-ir"
    )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name in options.names:
            model = folder / (f"{name}.onnx" if name in LARGE else f"{name}/model.onnx")
            print(compare(name, model, Path(scratch), options), flush=True)
        scaling(folder, Path(scratch), options)


if __name__ == "__main__":
    main()
