#!/usr/bin/env python3
"""Split a model into one part for each GPU, and export them, as folders or for Triton.

Any other option, such as --balance time or --slice, goes to the split: see `onnxsplit --help`.
"""

import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import onnxsplit
from onnxsplit.api.export import check_target
from onnxsplit.cli.commands import split, split_arguments
from onnxsplit.cli.main import exit_status, prepare_process, run_command
from onnxsplit.cli.parser import export_options, parse_split
from onnxsplit.cli.results import show_export, show_split, verification_status
from onnxsplit.export.placement import choose_gpus
from onnxsplit.folder.publish import Destination


def export_shards(options: Namespace) -> int:
    gpus = None if options.to != "gpus" and options.gpus is None else choose_gpus(options.gpus)
    if gpus and not (options.n_parts is not None or options.cut or _is_placed(options)):
        options.n_parts = len(gpus)
    options.bare = True  # an export holds no configs, so they need not limit the split
    Destination(options.output, "output", options.force)  # refuses now, and not after the split
    check_target(options.to, options.gpus, options.max_batch)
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
        folders = onnxsplit.export_folder(
            parts,
            options.output,
            options.gpus,
            force=options.force,
            to=options.to,
            max_batch=options.max_batch,
        )
    if not options.json:
        show_export(options, folders)
    return 0


def _is_placed(options: Namespace) -> bool:
    return (options.unsupported, options.supported) != (None, None)


def main() -> int:
    usage = "%(prog)s MODEL|FOLDER -o OUT [--to gpus|triton] [--gpus 0,1,2,3] ..."
    parser = ArgumentParser(usage=usage, description=__doc__, allow_abbrev=False)
    export_options(parser.add_argument)
    own, for_the_split = parser.parse_known_args()
    options = Namespace(**vars(parse_split(for_the_split)) | vars(own))
    return run_command(export_shards, options)


if __name__ == "__main__":
    prepare_process()
    sys.exit(exit_status(main))
