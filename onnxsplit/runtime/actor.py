"""The Ray actor that runs one stage. The driver's side of it is in `remote`."""

import hashlib
import itertools
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import OnnxSplitError
from ..folder.checksums import checked_meanwhile
from ..ort.devices import Device
from ..ort.fields import plain_fields, run_options_with
from ..ort.sessions import InMemoryModel, Settings
from ..ort.stacks import Stack
from ..ort.stage import Call, Stage
from ..ort.values import shape_of
from ..runner import Halves

ANSWERED = {
    *("end_profiling", "get_modelmeta", "get_profiling_start_time_ns", "get_provider_options"),
    *("get_providers", "get_tuning_results"),
}
"""The session's methods whose answers can be sent to the driver."""

_GLANCE = 1 << 20


class Token(NamedTuple):
    """The handle by which the driver refers to a value that an actor holds."""

    number: int


class Outcome(NamedTuple):
    """What the driver learns of a call: an error, or the outputs' shapes and tokens."""

    error: OnnxSplitError | None = None
    shapes: Mapping[str, tuple[int, ...]] = {}
    tokens: Mapping[str, Token] = {}


def fingerprint(path: Path) -> tuple[int, int, str] | None:
    """Return a file's size, modification time and a hash of its start, or None if it is absent.

    That is enough to tell a shared file from one with the same path on another machine.
    """
    if not path.is_file():
        return None
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(_GLANCE)).hexdigest()
    return path.stat().st_size, int(path.stat().st_mtime), digest


class StageActor:
    """One stage in a Ray worker, and the values that stay in its memory."""

    def __init__(self) -> None:
        self._inbox: tempfile.TemporaryDirectory[str] | None = None
        self._held: dict[Token, Any] = {}
        self._numbers = itertools.count()

    def fingerprints(self, paths: Sequence[Path]) -> list[object]:
        return [fingerprint(path) for path in paths]

    def receive(self, name: str, chunk: bytes) -> None:
        """Append bytes to the file `name` in the actor's temporary folder."""
        self._inbox = self._inbox or tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        (path := Path(self._inbox.name, name)).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)

    def load(
        self,
        source: Path | InMemoryModel,
        label: str,
        checksums: Mapping[str, str],
        device: Device,
        settings: Settings,
        shape_only: set[str],
        halves: Halves,
    ) -> Outcome:
        """Open the part from the files that were received, or from `source` if none were.

        The `checksums` are by the files' paths from the part's own folder.
        """
        if self._inbox and isinstance(source, Path):
            source = Path(self._inbox.name, source.name)
        try:
            with checked_meanwhile(
                source.parent if isinstance(source, Path) else Path(), checksums
            ):
                self._stage = Stage(source, label, device, settings, shape_only, halves)
        except OnnxSplitError as error:
            return Outcome(error)
        finally:
            if self._inbox:  # a file that the session has mapped stays readable
                self._inbox.cleanup()
        return Outcome()

    def fetch(self, token: Token) -> Any:
        return self._stage.fetch(self._held[token])

    def extends_in_place(self) -> bool:
        return self._stage.extends_in_place

    def ask(self, method: str) -> Any:
        answer = self._stage.ask(method)
        return plain_fields(answer) if method == "get_modelmeta" else answer

    def run(
        self,
        names: Sequence[str],
        outputs: Sequence[str],
        call: Call,
        released: Sequence[Token],
        *values: Any,
    ) -> Any:
        """Run the stage on `values`, named by `names`, and return an outcome and each output.

        Ray stores each returned value separately, so an output travels only to its readers.
        """
        inputs = dict(zip(names, self._received(values, released), strict=True))
        if call.in_place:
            call.in_place.buffers = {name: inputs.pop(name) for name in call.in_place.presents}
        try:
            results = self._stage.run(
                inputs, call._replace(options=call.options and run_options_with(call.options))
            )
        except OnnxSplitError as error:
            return Outcome(error), *[None] * len(outputs)
        return self._sent({name: results[name] for name in outputs}, call.stay)

    def stack(self, stacks: Sequence[Stack], released: Sequence[Token], *values: Any) -> Any:
        """Make the stacks, and return an outcome and each result, as `run` does.

        In `stacks`, each value is an index into `values`. A result is named by its stack's index.
        """
        given = self._received(values, released)
        try:
            made = self._stage.stack([each.with_values(given.__getitem__) for each in stacks])
        except OnnxSplitError as error:
            return (Outcome(error), *[None] * len(stacks)) if stacks else Outcome(error)
        stay = {str(k) for k, each in enumerate(stacks) if each.stays or each.is_buffer}
        return self._sent({str(k): value for k, value in enumerate(made)}, stay)

    def _received(self, values: Sequence[Any], released: Sequence[Token]) -> list[Any]:
        """Drop the `released` values, and return `values` with each token looked up."""
        for token in released:
            del self._held[token]
        return [self._held[value] if isinstance(value, Token) else value for value in values]

    def _sent(self, results: Mapping[str, Any], stay: Collection[str]) -> Any:
        """Return an outcome and each result. A result in `stay` is held here, and sent as None."""
        tokens = {name: Token(next(self._numbers)) for name in results if name in stay}
        self._held.update((token, results[name]) for name, token in tokens.items())
        shapes = {name: shape_of(v) for name, v in results.items() if hasattr(v, "shape")}
        sent = [None if name in stay else self._stage.fetch(v) for name, v in results.items()]
        outcome = Outcome(None, shapes, tokens)
        return (outcome, *sent) if sent else outcome  # Ray unpacks a tuple only of two or more
