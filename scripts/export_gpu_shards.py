#!/usr/bin/env python3
"""An example to copy: split a model into one part for each GPU, and export a folder for each.

    python export_gpu_shards.py MODEL --gpus 0,1,2,3 -o OUT

The installed command `onnxsplit-export-shards` does this with every option of a split, so any
other command line is handed on to that.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxsplit


def export_shards(model: Path, gpus: list[int], output: Path) -> None:
    """Split and verify into a temporary folder beside `output`, then export those parts."""
    with tempfile.TemporaryDirectory(prefix=".onnxsplit-", dir=output.parent) as parts:
        result = onnxsplit.split_to_folder(
            model, parts, n_parts=len(gpus), bare=True, progress=sys.stderr.isatty()
        )
        print(f"{result.plan}\n\n{result.verification}")
        for folder in onnxsplit.export_folder(parts, output, gpus):
            print(f"Wrote {folder}")
    print(f"Run it with: python {output / 'run.py'} INPUTS.npz OUTPUTS.npz")


def main(arguments: list[str]) -> int:
    match arguments:
        case [model, "--gpus", gpus, "-o", output] if _is_simple(model, gpus, Path(output)):
            try:
                export_shards(Path(model), [int(gpu) for gpu in gpus.split(",")], Path(output))
            except (onnxsplit.OnnxSplitError, OSError) as error:
                print(f"error: {error}", file=sys.stderr)
                return 1 if isinstance(error, onnxsplit.VerificationError) else 2
            return 0
    return subprocess.call([sys.executable, "-m", "onnxsplit", "export-shards", *arguments])


def _is_simple(model: str, gpus: str, output: Path) -> bool:
    """Tell whether the model exists, the GPUs are plain numbers, and the output is a new folder."""
    are_numbers = all(gpu.isdecimal() for gpu in gpus.split(","))
    return os.path.exists(model) and are_numbers and output.parent.is_dir() and not output.exists()


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a tensor's letters
    sys.exit(main(sys.argv[1:]))
