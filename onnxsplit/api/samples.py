"""The samples that `run_folder` and `compare_folders` are given: one, or a folder of them."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError
from ..inputs.initial import load_step
from ..inputs.roles import Roles
from ..ort.feeds import FeedSource
from ..ort.ports import Port
from ..progress import phase
from ..runner import OnDisk, sample_files
from ..runtime.in_turn import Waiting


class Samples:
    """Where each sample's feeds are, by the sample's name."""

    def __init__(self, inputs: FeedSource) -> None:
        path = Path(inputs) if isinstance(inputs, str | os.PathLike) else None
        is_a_test_data_set = path and any(path.glob("input_*.pb"))
        self.is_a_folder = bool(path and path.is_dir() and not is_a_test_data_set)
        self._sources: dict[str, FeedSource] = {_name_of(path): inputs}
        if path and self.is_a_folder:
            try:
                self._sources = dict(sample_files(path))
            except ValueError as error:
                raise InputError(str(error)) from error
        self.names = list(self._sources)

    @property
    def files(self) -> list[Path]:
        sources = self._sources.values()
        return [Path(each) for each in sources if isinstance(each, str | os.PathLike)]

    def load_into(self, waiting: Waiting, ports: Sequence[Port], roles: Roles) -> None:
        """Read and check every sample, so that a bad one is refused before any part is loaded."""
        with phase("read the samples", len(self.names), "sample") as advance:
            for name, source in self._sources.items():
                waiting[name] = load_step(source, ports, roles)
                advance(1)


def _name_of(path: Path | None) -> str:
    return Path(os.path.abspath(path)).stem if path else "inputs"


@contextmanager
def waiting_room(samples: Samples, disk: Path | None = None) -> Iterator[Waiting]:
    """Yield a place for the samples' values: memory for one sample, and files for more."""
    if len(samples.names) == 1:
        yield {}
    else:
        with tempfile.TemporaryDirectory(prefix=".onnxsplit-", dir=disk) as scratch:
            yield OnDisk(Path(scratch))
