#!/usr/bin/env python3
"""Split a model into one part for each GPU, and give each a self-contained folder.

Any other option, such as --balance time or --slice, goes to the split: see `onnxsplit --help`.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

from onnxsplit.cli.main import main as onnxsplit
from onnxsplit.cli.parser import gpu_numbers
from onnxsplit.devices import count_gpus


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="the .onnx file")
    parser.add_argument("--gpus", type=gpu_numbers, metavar="0,1,2,3", help="default: all here")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT")
    parser.add_argument("--force", action="store_true", help="replace an earlier export")
    options, split_options = parser.parse_known_args()
    gpus = range(count_gpus()) if options.gpus is None else options.gpus
    if not gpus:
        parser.exit(2, "error: no NVIDIA GPU was found here. Name the target's with --gpus 0,1.\n")
    if (options.output / "manifest.json").exists() and not options.force:
        parser.exit(2, f"error: {str(options.output)!r} holds an export. Pass --force.\n")
    count = [] if any(o.startswith("--cut") for o in split_options) else ["-n", str(len(gpus))]
    # The parts wait on the output's disk, since the system's temporary folder may be small.
    disk = next(folder for folder in options.output.absolute().parents if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=".onnxsplit-", dir=disk) as scratch:
        parts = str(Path(scratch, "parts"))
        split = [str(options.model.absolute()), *count, *split_options, "-o", parts]
        export = [
            "export",
            parts,
            f"--output={options.output}",
            f"--gpus={','.join(map(str, gpus))}",
        ]
        export += ["--force"] * options.force
        export += ["-q"] * bool({"-q", "--quiet", "--json"}.intersection(split_options))
        with contextlib.redirect_stdout(io.StringIO()) as summary:
            status = onnxsplit(split)
        lines = summary.getvalue().splitlines(keepends=True)
        sys.stdout.writelines(line for line in lines if Path(scratch).name not in line)
        return status if status or "--dry-run" in split_options else onnxsplit(export)


if __name__ == "__main__":
    sys.exit(main())
