#!/usr/bin/env python3
"""Split a model into one part for each GPU, and give each a self-contained folder.

Any other option, such as --balance time or --slice, goes to the split: see `onnxsplit --help`.
"""

import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import onnxsplit
from onnxsplit.cli.commands import split, split_arguments
from onnxsplit.cli.main import exit_status, prepare_process, run_command
from onnxsplit.cli.parser import gpu_numbers, parse
from onnxsplit.cli.results import show_export, show_split, verification_status
from onnxsplit.export.gpus import choose_gpus
from onnxsplit.folder.publish import Destination


def export_shards(options: Namespace) -> int:
    gpus = choose_gpus(options.gpus)
    if options.n_parts is None and options.cut is None:
        options.n_parts = len(gpus)
    Destination(options.output, "output", options.force)  # refuses now, and not after the split
    if options.dry_run:
        return split(options)
    arguments = split_arguments(options) | {"verify": options.verify is not False}
    # The parts wait on the output's disk, since the system's temporary folder may be small.
    disk = next(folder for folder in options.output.absolute().parents if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=".onnxsplit-", dir=disk) as scratch:
        parts = Path(scratch, "parts")
        result = onnxsplit.split_to_folder(options.model, parts, **arguments)
        show_split(options, result.plan, [], result.verification)
        if status := verification_status(result.verification, options, bool(options.verify)):
            return status
        folders = onnxsplit.export_folder(parts, options.output, gpus, force=options.force)
    if not options.json:
        show_export(options, folders)
    return 0


def main() -> int:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="the .onnx file")
    parser.add_argument("--gpus", type=gpu_numbers, metavar="0,1,2,3", help="default: all here")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT")
    parser.add_argument("--force", action="store_true", help="replace an earlier export")
    own, split_flags = parser.parse_known_args()
    _, options = parse([str(own.model.absolute()), *split_flags])
    options.gpus, options.output, options.force = own.gpus, own.output.expanduser(), own.force
    return run_command(export_shards, options)


if __name__ == "__main__":
    prepare_process()
    sys.exit(exit_status(main))
