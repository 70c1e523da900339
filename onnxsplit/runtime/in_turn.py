"""Running samples through one part at a time, so that a device need only hold the largest part."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Protocol

from ..errors import RunError
from ..folder.manifest import Manifest
from ..ort.stage import Stage
from ..ort.values import Values
from ..progress import phase
from .routing import Request, Router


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
