"""What the caller asks of a plan, checked once."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args

from ..arguments import check_choice, listed, option, whole_number
from ..errors import InputError, InputTypeError
from ..model.write import ExternalData
from ..units import parse_size, plural

Strategy = Literal["auto", "single", "best"]
Balance = Literal["size", "flops", "time"]
CutPoints = Iterable[str | Iterable[str]]
Size = float | str


@dataclass(frozen=True)
class Goal:
    """The caller's options for planning, as `make_goal` has checked them."""

    n_parts: int | None = None
    named_cuts: tuple[tuple[str, ...], ...] | None = None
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

    @property
    def is_plain(self) -> bool:
        """Tell whether equal sizes are all that is asked for."""
        return self.balance == "size" and not (self.speeds or self.max_size or self.max_memory)

    def speeds_for(self, n_parts: int) -> Sequence[float]:
        return self.speeds or [1.0] * n_parts

    def memory_for(self, n_parts: int) -> Sequence[int]:
        return self.max_memory * n_parts if len(self.max_memory) == 1 else self.max_memory


def make_goal(
    n_parts: int | None,
    cut_points: CutPoints | None,
    *,
    strategy: Strategy = "auto",
    balance: Balance = "size",
    speeds: Iterable[float] | None = None,
    max_size: Size | None = None,
    max_memory: Size | Iterable[Size] | None = None,
    profile: str | os.PathLike[str] | None = None,
    slice: bool = False,
    dedupe: bool = False,
    strip: bool = False,
    relay: bool = False,
    external_data: ExternalData = "auto",
) -> Goal:
    check_choice("strategy", strategy, get_args(Strategy))
    check_choice("balance", balance, get_args(Balance))
    check_choice("external_data", external_data, get_args(ExternalData))
    if profile is not None and balance != "time":
        raise InputError(f"a profile holds times. Add {option('balance', 'time')}.")
    one_cap = isinstance(max_memory, str | Real)
    caps: list[Any] = [max_memory] if one_cap else listed("max_memory", max_memory)
    goal = Goal(
        n_parts=None if n_parts is None else whole_number("the number of parts", n_parts),
        named_cuts=None if cut_points is None else _named_cuts(cut_points),
        strategy=strategy,
        balance=balance,
        speeds=() if speeds is None else _speeds(speeds),
        max_size=None if max_size is None else parse_size(max_size),
        max_memory=tuple(map(parse_size, caps)),
        profile=None if profile is None else Path(profile),
        slice=bool(slice),
        dedupe=bool(dedupe),
        strip=bool(strip),
        relay=bool(relay),
        external_data=external_data,
    )
    return replace(goal, n_parts=_count_parts(goal))


def _count_parts(goal: Goal) -> int | None:
    """Return the number of parts that the options agree on, or None if caps are to decide it."""
    by_number = f"a number of parts ({option('n_parts')})"
    by_name = f"cut points ({option('cut_points')})"
    if goal.n_parts is not None and goal.named_cuts is not None:
        raise InputError(f"give either {by_number} or {by_name}, not both.")
    counts = {
        "n_parts": goal.n_parts,
        "cut_points": None if goal.named_cuts is None else len(goal.named_cuts) + 1,
        "speeds": len(goal.speeds) or None,
        "max_memory": len(goal.max_memory) if len(goal.max_memory) > 1 else None,
    }
    given = {name: count for name, count in counts.items() if count is not None}
    if len(set(given.values())) > 1:
        asked = (f"{option(name)} asks for {plural(n, 'part')}" for name, n in given.items())
        raise InputError(f"{', but '.join(asked)}. Give one figure for each part.")
    if not (given or goal.max_size or goal.max_memory):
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
        raise InputTypeError("each cut point must be a tensor's name, or a list of names.")
    return cuts


def _speeds(speeds: object) -> tuple[float, ...]:
    values = listed("speeds", speeds)
    if not all(isinstance(speed, Real) for speed in values):
        raise InputTypeError(f"{option('speeds')} must be numbers, not {values!r}.")
    if not values or not all(0 < speed < math.inf for speed in values):
        raise InputError(f"{option('speeds')} must be positive, one for each part, not {values!r}.")
    return tuple(map(float, values))
