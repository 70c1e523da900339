"""What the caller asks of a plan: the options, their checks, and the loads and caps that follow."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, cast, get_args

from ...arguments import check_choice, listed, option, whole_number
from ...errors import InputError, InputTypeError
from ...model.files.model import Model
from ...model.files.write import ExternalData
from ...ort.devices import DeviceSpec
from ...ort.feeds import FeedSource
from ...ort.sessions import Libraries
from ...units import parse_bandwidth, parse_size, plural
from ..balance.links import Links
from ..balance.loads import Load
from ..cuts.named import marked_cuts
from ..cuts.ordering import Ordering, Partition
from ..cuts.unsupported import Unsupported
from ..probe.workload import EstimateFor, Providers

Strategy = Literal["auto", "single", "best"]
Balance = Literal["size", "flops", "time"]
CutPoints = Iterable[str | Iterable[str]]
Size = float | str
Names = str | Iterable[str]

T = TypeVar("T")

ASSUMED_FLOPS = 1e12
"""The FLOPs a second of a device of speed 1, for weighing FLOPs against links."""

Costs = Sequence[float] | None
"""Each node's cost, or None where the balance is by size."""


class Options(TypedDict, total=False):
    """The options as the caller gave them, not yet checked. `plan_split` describes each."""

    strategy: Strategy
    balance: Balance
    speeds: Iterable[float] | None
    max_size: Size | None
    max_memory: Size | Iterable[Size] | None
    profile: str | os.PathLike[str] | None
    slice: bool
    dedupe: bool
    strip: bool
    relay: bool
    external_data: ExternalData
    inputs: FeedSource | None
    dims: Mapping[str, int] | None
    providers: Providers | None
    custom_ops: Libraries | None
    bandwidth: Size | Iterable[Size] | None
    fill: bool
    fix_dims: bool
    roles: Mapping[str, str] | None
    unsupported: Names | None
    supported: Names | None
    max_parts: int | None
    estimate_for: EstimateFor | None


def options_among(arguments: Mapping[str, Any]) -> Options:
    """Pick every option from a public function's `locals()`, or from the command line's flags."""
    return cast(Options, {name: arguments[name] for name in Options.__annotations__})


@dataclass(frozen=True)
class Goal:
    """The caller's options for planning, as `make_goal` has checked them."""

    n_parts: int | None = None
    named_cuts: tuple[tuple[str, ...], ...] | None = None
    is_as_marked: bool = False
    """Whether the named cuts are those of the file's own pipeline stages."""
    strategy: Strategy = "auto"
    balance: Balance = "size"
    speeds: tuple[float, ...] = ()
    max_size: int | None = None
    max_memory: tuple[int, ...] = ()
    profile: Path | None = None
    slice: bool = False
    dedupe: bool = False
    strip: bool = False
    relay: bool = False
    external_data: ExternalData = "auto"
    bandwidths: tuple[float, ...] = ()
    fill: bool = False
    fix_dims: bool = False
    unsupported_names: tuple[str, ...] | None = None
    supported_names: tuple[str, ...] | None = None
    max_parts: int | None = None
    unsupported: Unsupported | None = None
    """The nodes that `unsupported_names` and `supported_names` rule out, once the model is read."""
    caches_may_cross: bool = True
    """Whether a cache may cross a cut. onnxruntime-genai cannot pass one from part to part."""
    machine: tuple[DeviceSpec, ...] | None = None
    """The devices of this machine that the plan must fit, or () for the planner to choose them."""

    @property
    def is_for_an_accelerator(self) -> bool:
        return (self.unsupported_names, self.supported_names) != (None, None)

    @property
    def has_caps(self) -> bool:
        return bool(self.max_size or self.max_memory) or self.machine is not None

    @property
    def is_plain(self) -> bool:
        """Whether the goal is only parts of equal size, with no speeds and no caps."""
        return self.balance == "size" and not (self.speeds or self.max_size or self.max_memory)

    def speeds_for(self, n_parts: int) -> Sequence[float]:
        return self.speeds[:n_parts] or [1.0] * n_parts

    def memory_for(self, n_parts: int) -> Sequence[int]:
        return _for_each(self.max_memory, n_parts)

    def link_prices(self, n_parts: int) -> Sequence[float]:
        """Return, for each link, the seconds or the FLOPs that a byte is worth."""
        rate = 1 if self.balance == "time" else ASSUMED_FLOPS
        return [rate / bandwidth for bandwidth in _for_each(self.bandwidths, n_parts - 1)]

    @property
    def devices(self) -> int | None:
        """The number of devices, if an option lists a figure for each."""
        return next(iter(_listed_devices(self).values()), None)


def _for_each(figures: tuple[T, ...], count: int) -> tuple[T, ...]:
    """Return `count` figures, where a single one stands for all."""
    return figures * count if len(figures) == 1 else figures[:count]


def make_goal(
    model: Model,
    n_parts: int | None,
    cut_points: CutPoints | None,
    options: Options,
    machine: tuple[DeviceSpec, ...] | None = None,
) -> Goal:
    """Return the goal, or raise InputError if an option is invalid or clashes with another."""
    caps = _one_or_more("max_memory", options["max_memory"])
    if [str(cap).strip().lower() for cap in caps] == ["auto"]:
        caps, machine = [], machine or ()
    balance, external_data = options["balance"], options["external_data"]
    check_choice("strategy", options["strategy"], get_args(Strategy))
    check_choice("balance", balance, get_args(Balance))
    check_choice("external_data", external_data, get_args(ExternalData))
    if options["profile"] is not None and balance != "time":
        raise InputError(f"a profile holds times. Add {option('balance', 'time')}.")
    if options["max_memory"] is not None and external_data == "auto":
        external_data = "always"  # embedded weights take twice their size while they load
    goal = replace(
        _number_or_names(n_parts, cut_points),
        strategy=options["strategy"],
        balance=balance,
        speeds=_if_given(_speeds, options["speeds"]) or (),
        max_size=_if_given(parse_size, options["max_size"]),
        max_memory=tuple(map(parse_size, caps)),
        profile=_if_given(Path, options["profile"]),
        slice=bool(options["slice"]),
        dedupe=bool(options["dedupe"]),
        strip=bool(options["strip"]),
        relay=bool(options["relay"]),
        external_data=external_data,
        bandwidths=tuple(map(parse_bandwidth, _one_or_more("bandwidth", options["bandwidth"]))),
        fill=bool(options["fill"]),
        fix_dims=bool(options["fix_dims"]),
        unsupported_names=_if_given(partial(_names, "unsupported"), options["unsupported"]),
        supported_names=_if_given(partial(_names, "supported"), options["supported"]),
        max_parts=_if_given(partial(whole_number, option("max_parts")), options["max_parts"]),
        machine=machine,
    )
    if not (goal.is_for_an_accelerator or goal.has_caps or goal.devices):
        goal = _or_as_marked(goal, model)
    _check_accelerator(goal)
    if goal.bandwidths and balance == "size":
        raise InputError(
            f"links cost time, which bytes of weights do not measure. With {option('bandwidth')}, "
            f"add {option('balance', 'time')} or {option('balance', 'flops')}."
        )
    if goal.fill and (not (goal.max_memory or machine is not None) or goal.named_cuts is not None):
        raise InputError(
            f"{option('fill', True)} chooses the cuts by each device's memory. Give it "
            f"{option('max_memory')}, and no {option('cut_points')}."
        )
    agreed = _count_parts(goal)
    return goal if goal.fill else replace(goal, n_parts=agreed)  # filling may not use every device


def plain_goal(n_parts: int | None, cut_points: CutPoints | None) -> Goal:
    """Make the goal of a caller who has no other options."""
    if n_parts is None and cut_points is None:
        raise InputError(f"say how to split: give {option('n_parts')} or {option('cut_points')}.")
    goal = _number_or_names(n_parts, cut_points)
    return replace(goal, n_parts=_count_parts(goal))


def _or_as_marked(goal: Goal, model: Model) -> Goal:
    """Return the goal, with the cuts of the file's own pipeline stages if it names no others."""
    if goal.n_parts is not None or goal.named_cuts is not None or not (cuts := marked_cuts(model)):
        return goal
    return replace(goal, named_cuts=_named_cuts(cuts), is_as_marked=True)


def _number_or_names(n_parts: int | None, cut_points: CutPoints | None) -> Goal:
    return Goal(
        n_parts=_if_given(partial(whole_number, "the number of parts"), n_parts),
        named_cuts=_if_given(_named_cuts, cut_points),
    )


def _if_given(parse: Callable[[Any], T], given: object) -> T | None:
    return None if given is None else parse(given)


def _check_accelerator(goal: Goal) -> None:
    """Raise InputError if the options for an accelerator are incomplete, or clash with others."""
    either = f"{option('unsupported')} or {option('supported')}"
    if not goal.is_for_an_accelerator:
        if goal.max_parts:
            raise InputError(
                f"{option('max_parts')} limits the parts that {either} give. Add one of those, or "
                f"ask for a number of parts with {option('n_parts')}."
            )
        return
    others = {
        option("cut_points"): goal.named_cuts is not None,
        option("fill", True): goal.fill,
        option("strategy", "single"): goal.strategy == "single",
    }
    if other := next(filter(others.__getitem__, others), None):
        raise InputError(f"with {either}, the operators decide the cuts. Leave out {other}.")


def _names(argument: str, given: Names) -> tuple[str, ...]:
    """Return the names in a list, or in a text with commas. `@FILE` has one on each line."""
    entries = given.split(",") if isinstance(given, str) else listed(argument, given)
    if not all(isinstance(entry, str) for entry in entries):
        raise InputTypeError(f"{option(argument)} must be names, not {entries!r}.")
    lists = (_lines_of(e.strip()[1:]) if e.strip().startswith("@") else [e] for e in entries)
    return tuple(dict.fromkeys(filter(None, (name.strip() for each in lists for name in each))))


def _lines_of(file: str) -> list[str]:
    try:
        lines = Path(os.path.expanduser(file)).read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"cannot read the names in {file!r}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file!r} is not UTF-8 text. Save it as that.") from error
    return [line for line in lines if not line.lstrip().startswith("#")]


def _one_or_more(name: str, figures: object) -> list[Any]:
    return [figures] if isinstance(figures, str | Real) else listed(name, figures)


def _listed_devices(goal: Goal) -> dict[str, int]:
    """Return, for each option with a figure per device or link, how many devices it implies."""
    counts = {
        "speeds": len(goal.speeds),
        "max_memory": len(goal.max_memory) if len(goal.max_memory) > 1 else 0,
        "bandwidth": len(goal.bandwidths) + 1 if len(goal.bandwidths) > 1 else 0,
    }
    return {name: count for name, count in counts.items() if count}


def _count_parts(goal: Goal) -> int | None:
    """Return the number of parts that the options agree on, or None if caps are to decide it."""
    by_number = f"a number of parts ({option('n_parts')})"
    by_name = f"cut points ({option('cut_points')})"
    if goal.n_parts is not None and goal.named_cuts is not None:
        raise InputError(f"give either {by_number} or {by_name}, not both.")
    counts = {
        "n_parts": goal.n_parts,
        "cut_points": None if goal.named_cuts is None else len(goal.named_cuts) + 1,
        **_listed_devices(goal),
    }
    given = {name: count for name, count in counts.items() if count is not None}
    if len(set(given.values())) > 1:
        asked = (f"{option(name)} asks for {plural(n, 'part')}" for name, n in given.items())
        each = "part, and one bandwidth for each cut" if "bandwidth" in given else "part"
        raise InputError(f"{', but '.join(asked)}. Give one figure for each {each}.")
    if any(count > (goal.max_parts or count) for count in given.values()):
        raise InputError(f"{option(next(iter(given)))} asks for more than {option('max_parts')}.")
    if not (given or goal.has_caps or goal.is_for_an_accelerator):
        raise InputError(
            f"say how to split: give {by_number}, {by_name}, {option('max_size')} or "
            f"{option('max_memory')}."
        )
    return next(iter(given.values()), None)


def _named_cuts(cut_points: object) -> tuple[tuple[str, ...], ...]:
    cuts = tuple(
        (cut,) if isinstance(cut, str) else tuple(listed("a cut point that is no name", cut))
        for cut in listed("cut_points", cut_points)
    )
    if not all(cut and all(isinstance(name, str) for name in cut) for cut in cuts):
        raise InputTypeError("each cut point must be a name, or a list of names.")
    return cuts


def _speeds(speeds: object) -> tuple[float, ...]:
    values = listed("speeds", speeds)
    if not all(isinstance(speed, Real) for speed in values):
        raise InputTypeError(f"{option('speeds')} must be numbers, not {values!r}.")
    if not values or not all(0 < speed < math.inf for speed in values):
        raise InputError(f"{option('speeds')} must be positive, one for each part, not {values!r}.")
    return tuple(map(float, values))


def load_of(ordering: Ordering, costs: Costs) -> Load:
    """Return the load to balance: the `costs`, or bytes if there are none."""
    return ordering.size if costs is None else ordering.cost(costs)


def caps_of(ordering: Ordering, goal: Goal, n_parts: int) -> list[tuple[Load, Sequence[float]]]:
    """Return each load that the goal caps, with the cap of each part."""
    caps: list[tuple[Load, Sequence[float]]] = []
    if goal.max_size:
        caps.append((ordering.file_size, [goal.max_size] * n_parts))
    if goal.max_memory:
        caps.append((ordering.memory, goal.memory_for(n_parts)))
    return caps


def links_of(ordering: Ordering, goal: Goal, n_parts: int) -> Links | None:
    return Links(*ordering.transfers, goal.link_prices(n_parts)) if goal.bandwidths else None


def link_loads(partition: Partition, goal: Goal) -> list[float]:
    """Return what each stage pays to receive and to send."""
    links = links_of(partition.ordering, goal, len(partition.spans))
    return links.paid(partition.positions) if links else [0.0] * len(partition.spans)


def heaviest_stage(partition: Partition, goal: Goal, loads: Sequence[float]) -> float:
    """Return the greatest of the parts' `loads`, each over its speed and with its links added."""
    stages = zip(loads, goal.speeds_for(len(loads)), link_loads(partition, goal), strict=True)
    return max(load / speed + paid for load, speed, paid in stages)
