#!/usr/bin/env python3
"""Fuzz the wire scanner against protobuf's parser, with atheris, from the repository's root:

    python -m scripts.fuzz_scanner -max_total_time=120 -timeout=10

Keep what it finds as a case in tests/files/test_wire.py.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["onnxsplit"]):
    from onnxsplit.model import read, scan  # noqa: F401

from tests.model.test_wire import agrees_or_refuses, payloads_everywhere


def main() -> None:
    scan.LARGE, scan.LONG_LIST = 8, 16  # so that tiny files reach every path
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        (corpus / "seed").write_bytes(payloads_everywhere(2).SerializeToString())
        model = Path(scratch, "model.onnx")
        atheris.Setup([*sys.argv, str(corpus)], lambda data: agrees_or_refuses(model, data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
