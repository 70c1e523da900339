"""Running samples through one part at a time, so that a device need only hold the largest part."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from ..errors import InputError, RunError
from ..folder.manifest import Manifest
from ..inputs.plain_steps import load_step
from ..inputs.roles import Roles
from ..ort.feeds import FeedSource
from ..ort.stage import Stage
from ..ort.values import Port, Values
from ..progress import phase
from ..standalone import OnDisk, sample_files
from .chain import Request, Router


class Waiting(Protocol):
    """A store that holds each sample's values, by its name, until the next part is loaded."""

    def __getitem__(self, sample: str) -> Values: ...

    def __setitem__(self, sample: str, values: Values) -> None: ...


def in_turn(
    openers: Sequence[Callable[[], Stage]], work: str
) -> closing[Generator[tuple[int, Stage], None, None]]:
    """Return the stages with their indices. Each is closed before the next is opened."""

    def stages() -> Generator[tuple[int, Stage], None, None]:
        with phase(work, len(openers), "part") as advance:
            for index, open_stage in enumerate(openers):
                with closing(open_stage()) as stage:
                    yield index, stage
                advance(1)

    return closing(stages())


def run_in_turn(
    manifest: Manifest,
    openers: Sequence[Callable[[], Stage]],
    samples: Sequence[str],
    waiting: Waiting,
    watch: Callable[[int, str, Values], None] | None = None,
) -> None:
    """Load each part in turn, and take every sample through it.

    Each sample's feeds in `waiting` are replaced with the model's outputs. `watch` is given a
    part's index, a sample's name, and what that part is about to be fed.
    """
    router, outputs = Router(manifest), [port.name for port in manifest.outputs]
    with in_turn(openers, "run the parts") as stages:
        for index, stage in stages:
            for sample in samples:
                request = Request(waiting[sample], outputs)
                if watch:
                    watch(index, sample, router.inputs(index, request))
                try:
                    router.advance(index, request, stage.run_to_host)
                except RunError as error:
                    raise on_sample(error, sample, samples) from error
                waiting[sample] = request.values


def on_sample(error: RunError, sample: str, samples: Sequence[str]) -> RunError:
    """Return the error with the name of the sample that caused it, if there are several."""
    return RunError(f"on the sample {sample!r}, {error}" if len(samples) > 1 else str(error))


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
