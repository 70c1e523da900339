"""Running stages as Ray actors: the actor's side, and then the driver's.

The driver passes only references, so activations go straight from node to node. A value that stays
with its actor is known by a `Token`. Once the driver has dropped such a value, its next `run` or
`stack` on that stage tells the actor to release it.
"""

import hashlib
import itertools
import tempfile
import weakref
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DeviceError, InputError, OnnxSplitError, RunError
from ..folder.checksums import checked_meanwhile, checksums_for
from ..folder.manifest import Manifest, PartEntry, part_halves, part_source
from ..ort.devices import Device, DeviceSpec, parse_device
from ..ort.library import plain_fields, run_options_with
from ..ort.sessions import InMemoryModel, Settings, options_for
from ..ort.stacks import Stack
from ..ort.stage import PLAIN, AnyStage, Blank, Call, Stage
from ..ort.values import Values, shape_of
from ..standalone import Halves

try:
    import ray
except ImportError as missing:
    raise DeviceError(
        "running on a cluster needs Ray. Install onnxsplit's [ray] extra."
    ) from missing

ANSWERED = {
    *("end_profiling", "get_modelmeta", "get_profiling_start_time_ns", "get_provider_options"),
    *("get_providers", "get_tuning_results"),
}
"""The session's methods whose answers can be sent to the driver."""

_HASHED_BYTES = 1 << 20
_PLACEMENT_SECONDS = 120
_SENT_AT_ONCE = 32 << 20
_RESOURCE_CLAIM = 0.001  # enough to pin an actor to a node, and leave room for others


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
        digest = hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest()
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


@dataclass(eq=False)
class _Elsewhere:
    """An output in Ray's object store, or held by its actor."""

    handle: Any
    shape: tuple[int, ...] | None


class RemoteStage:
    """The driver's handle on a stage that runs in a Ray actor."""

    def __init__(self, entry: PartEntry, demands: Mapping[str, float]) -> None:
        """`demands` has the amount of each Ray resource that the actor needs, such as "GPU"."""
        self._entry, self._demands = entry, dict(demands)
        self._outputs = [port.name for port in entry.outputs]
        self._shape_only = entry.shape_only_inputs
        self._released: deque[Token] = deque()
        named = {name: amount for name, amount in demands.items() if name != "GPU"}
        options = {"num_cpus": 0, "num_gpus": demands.get("GPU", 0), "resources": named}
        self._actor = ray.remote(StageActor).options(**options).remote()

    def load(
        self, folder: Path, manifest: Manifest, index: int, device: Device, settings: Settings
    ) -> None:
        """Have the actor open its part, after sending the files unless it sees the same ones."""
        source, checksums = part_source(folder, self._entry), {}
        if isinstance(source, Path):
            names = dict(zip(self._entry.files, [source.name, *self._entry.beside], strict=True))
            if not self._sees([folder / file for file in names]):
                for file, name in names.items():
                    self._send(folder / file, name)
            checksums = {names[file]: each for file, each in checksums_for(manifest, names).items()}
        elif not self._sees(list(source.stamps)):
            raise InputError(
                f"the Ray node of part {index} does not see the model's files, in {str(folder)!r}. "
                "Put them in a folder that all nodes share, or split the model into a parts folder."
            )
        self._local_options = partial(options_for, device, settings)
        own = device, settings, self._shape_only, part_halves(manifest.parts, index)
        self._outcome(self._actor.load.remote(source, self._entry.files[0], checksums, *own))
        self.extends_in_place: bool = self._get(self._actor.extends_in_place.remote())

    def run(self, inputs: Mapping[str, Any], call: Call = PLAIN) -> Values:
        outputs = self._outputs
        if own := call.in_place:  # Ray resolves only the references that are arguments themselves
            inputs = {**inputs, **own.buffers}
            outputs = [name for name in outputs if name not in own.presents.values()]
            call = call._replace(in_place=replace(own, buffers={}), is_repeated=False)
        arguments = [self._argument(name, value) for name, value in inputs.items()]
        call = call._replace(options=call.options and plain_fields(call.options))
        return self._call(self._actor.run, outputs, (list(inputs), outputs, call), arguments)

    def stack(self, stacks: Sequence[Stack]) -> list[Any]:
        arguments: list[Any] = []

        def numbered(value: Any) -> int:
            """Append a value to `arguments`, and return its index.

            Ray resolves only the references that are arguments themselves.
            """
            arguments.append(value.handle if isinstance(value, _Elsewhere) else value)
            return len(arguments) - 1

        settings = ([each.with_values(numbered) for each in stacks],)
        names = [str(k) for k in range(len(stacks))]
        return list(self._call(self._actor.stack, names, settings, arguments).values())

    def fetch(self, value: Any) -> Any:
        if not isinstance(value, _Elsewhere):
            return value
        held = isinstance(value.handle, Token)
        result = self._get(self._actor.fetch.remote(value.handle) if held else value.handle)
        return result.copy() if isinstance(result, np.ndarray) else result  # Ray's is read-only

    def empty_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return np.empty(shape, dtype)

    def ask(self, method: str) -> Any:
        if method == "get_session_options":  # they cannot be sent, but can be made again
            return self._local_options()
        if method not in ANSWERED:
            raise RunError(f"{method} gives objects that cannot leave a Ray actor.")
        return self._get(self._actor.ask.remote(method))

    def shares_memory(self, other: AnyStage) -> bool:
        return other is self

    def close(self) -> None:
        if self._actor is not None and ray.is_initialized():
            ray.kill(self._actor)
        self._actor = None

    def _sees(self, paths: Sequence[Path]) -> bool:
        seen = self._get(self._actor.fingerprints.remote(paths), _PLACEMENT_SECONDS)
        return bool(seen == [fingerprint(path) for path in paths])

    def _send(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            while chunk := file.read(_SENT_AT_ONCE):
                self._get(self._actor.receive.remote(name, chunk))

    def _call(
        self, method: Any, names: Sequence[str], settings: Sequence[Any], arguments: Sequence[Any]
    ) -> Values:
        """Call the actor's `run` or `stack`, and return a handle on each result, by `names`."""
        released = []
        with suppress(IndexError):  # another thread may take the last
            while True:
                released.append(self._released.popleft())
        returned = method.options(num_returns=1 + len(names)).remote(
            *settings, released, *arguments
        )
        status, *references = returned if names else [returned]
        outcome, results = self._outcome(status), {}
        for name, reference in zip(names, references, strict=True):
            results[name] = _Elsewhere(
                outcome.tokens.get(name, reference), outcome.shapes.get(name)
            )
            if name in outcome.tokens:
                weakref.finalize(results[name], self._released.append, outcome.tokens[name])
        return results

    def _argument(self, name: str, value: Any) -> Any:
        """Return what to send for an input: only its shape if the part reads no more than that."""
        if name in self._shape_only and getattr(value, "shape", None) is not None:
            return Blank(shape_of(value))
        return value.handle if isinstance(value, _Elsewhere) else value

    def _outcome(self, reference: Any) -> Outcome:
        outcome: Outcome = self._get(reference)
        if outcome.error:
            raise outcome.error
        return outcome

    def _get(self, reference: Any, seconds: float | None = None) -> Any:
        """Wait for a Ray reference, and turn Ray's errors into DeviceError or RunError."""
        name = self._entry.files[0]
        try:
            return ray.get(reference, timeout=seconds)
        except ray.exceptions.GetTimeoutError as error:
            raise DeviceError(
                f"Ray found no node for {name} within {seconds} s. It needs {self._demands}: "
                "free those, or check `ray status`."
            ) from error
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise RunError(
                f"the Ray actor of {name} died or lost its input ({cause}). Open a new pipeline."
            ) from error


def open_remote_stages(
    address: str,
    folder: Path,
    manifest: Manifest,
    specs: Sequence[DeviceSpec],
    settings: Sequence[Settings],
) -> list[AnyStage]:
    """Start an actor for each part on the cluster at `address`, and load the part in it.

    A device may end in `@resource`, to put its stage on a node that has that Ray resource. Stages
    that name the same numbered GPU and resource each claim an equal fraction of a GPU.
    """
    placed = [_placement(spec) for spec in specs]
    _attach(address)
    numbered = [(device, resource) for device, resource in placed if "device_id" in device.options]
    sharing = Counter(
        (device.index, resource) for device, resource in numbered if device.memory == "cuda"
    )
    available, stages = ray.cluster_resources(), []
    with ExitStack() as on_failure:
        for entry, (device, resource) in zip(manifest.parts, placed, strict=True):
            demands = {resource: _RESOURCE_CLAIM} if resource else {}
            if device.memory == "cuda":
                stages_on_it = (
                    sharing[device.index, resource] if (device, resource) in numbered else 1
                )
                demands["GPU"] = 100 // stages_on_it / 100
            if absent := [name for name in demands if name not in available]:
                raise DeviceError(
                    f"no node of the Ray cluster has {absent[0]!r}. See `ray status`."
                )
            stages.append(RemoteStage(entry, demands))
            on_failure.callback(stages[-1].close)
        for index, (device, _) in enumerate(placed):
            # Ray shows an actor only the GPU that it was given.
            own_gpu = {"device_id": "0"} if device.memory == "cuda" else {}
            own = replace(device, options={**device.options, **own_gpu})
            stages[index].load(folder, manifest, index, own, settings[index])
        on_failure.pop_all()
    return list(stages)


def _placement(spec: DeviceSpec) -> tuple[Device, str]:
    """Return a device, and the Ray resource after its `@`, or "" if it has none."""
    text, options = (spec, {}) if isinstance(spec, str) else spec
    name, _, resource = text.partition("@")
    return parse_device((name, options)), resource


def _attach(address: str) -> None:
    """Connect to a running Ray cluster, unless Ray is initialised already."""
    if ray.is_initialized():
        return
    if address in ("", "local"):  # Ray would start a cluster of its own
        raise InputError("give the address of a running Ray cluster, or 'auto' to look for one.")
    try:
        ray.init(address=address, logging_level="error", log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise DeviceError(f"cannot reach a Ray cluster at {address!r}. Start one first.") from error
    except RuntimeError as error:  # other versions of Ray or Python, above all
        raise DeviceError(
            f"cannot join the Ray cluster at {address!r}: {' '.join(str(error).split())} "
            "Install the cluster's versions here."
        ) from error
