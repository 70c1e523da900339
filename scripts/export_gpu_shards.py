#!/usr/bin/env python3
"""An example to copy: split a model into one part for each GPU, and export a folder for each.

    python export_gpu_shards.py MODEL --gpus 0,1,2,3 -o OUT

The installed command `onnxsplit-export-shards` does the same, with every option of a split.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import onnxsplit


def gpu_numbers(text: str) -> list[int]:
    return [int(gpu) for gpu in text.split(",")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--gpus", type=gpu_numbers, required=True, metavar="0,1,2,3")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--max-memory", metavar="SIZE", help="what each GPU can spare, as in 20GB")
    parser.add_argument("--force", action="store_true", help="replace an earlier export")
    options = parser.parse_args()
    try:
        # The parts wait on the output's disk, since the system's temporary folder may be small.
        options.output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".onnxsplit-", dir=options.output.parent) as parts:
            result = onnxsplit.split_to_folder(
                options.model,
                parts,
                n_parts=len(options.gpus),
                max_memory=options.max_memory,
                estimate_for="cuda",
                bare=True,
                progress=sys.stderr.isatty(),
            )
            print(f"{result.plan}\n\n{result.verification}")
            folders = onnxsplit.export_folder(
                parts, options.output, options.gpus, force=options.force
            )
    except (onnxsplit.OnnxSplitError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, onnxsplit.VerificationError) else 2
    print(*(f"Wrote {folder}" for folder in folders), sep="\n")
    print(f"Run it with: python {options.output / 'run.py'} INPUTS.npz OUTPUTS.npz")
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a tensor's letters
    sys.exit(main())
