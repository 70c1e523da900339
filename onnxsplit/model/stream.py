"""Writing payloads to files, two at a time."""

import os
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from functools import partial, reduce
from operator import and_
from pathlib import Path

from ..progress import phase
from .payload import Payload

WRITERS = 2
"""The files written at once. A second stream keeps the disk busy; more would make it seek."""


def write_files(folder: Path, files: Mapping[str, Payload], made_from: Iterable[Path] = ()) -> None:
    """Write each payload to the file of its name in a folder. The first failure stops the rest.

    Nobody may read the new files who may not read those that they are `made_from`.
    """
    stop = threading.Event()
    mode = 0o600 | reduce(and_, (path.stat().st_mode for path in made_from), 0o666)

    def report(amount: int) -> None:
        if stop.is_set():
            raise CancelledError
        advance(amount)

    def write(name: str) -> None:
        report(0)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb", opener=partial(os.open, mode=mode)) as file:
            files[name].write_to(file, report)

    total = sum(payload.size for payload in files.values())
    with phase("write", total) as advance, ThreadPoolExecutor(WRITERS) as pool:
        try:
            done, _ = wait([pool.submit(write, name) for name in files], None, FIRST_EXCEPTION)
            for future in done:
                future.result()
        finally:
            stop.set()
