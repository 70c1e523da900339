"""What the caller asks of a plan, checked once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from ..arguments import check_choice, listed, whole_number
from ..errors import InputError, InputTypeError
from ..units import parse_size, plural

Strategy = Literal["auto", "single", "best"]
Balance = Literal["size", "flops", "time"]
CutPoints = Iterable[str | Iterable[str]]
Size = int | str


@dataclass(frozen=True)
class Goal:
    n_parts: int | None = None
    cuts: tuple[tuple[str, ...], ...] | None = None
    strategy: Strategy = "auto"
    balance: Balance = "size"
    speeds: tuple[float, ...] = ()
    max_size: int | None = None
    max_memory: tuple[int, ...] = ()
    relay: bool = False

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
    strategy: Strategy = "auto",
    balance: Balance = "size",
    speeds: Iterable[float] | None = None,
    max_size: Size | None = None,
    max_memory: Size | Iterable[Size] | None = None,
    relay: bool = False,
) -> Goal:
    if n_parts is not None and cut_points is not None:
        raise InputError("give either a number of parts (-n) or cut points (--cut), not both.")
    check_choice("strategy", strategy, get_args(Strategy))
    check_choice("balance", balance, get_args(Balance))
    cuts = None if cut_points is None else _cuts(cut_points)
    paces = () if speeds is None else _speeds(speeds)
    memory = [max_memory] if isinstance(max_memory, Size) else listed("max_memory", max_memory)
    counts = {
        "-n": None if n_parts is None else whole_number("the number of parts", n_parts),
        "--cut": None if cuts is None else len(cuts) + 1,
        "--speeds": len(paces) or None,
        "--max-memory": len(memory) if len(memory) > 1 else None,
    }
    given = {option: count for option, count in counts.items() if count is not None}
    caps = tuple(map(parse_size, memory))
    if len(set(given.values())) > 1:
        asked = ", but ".join(f"{o} asks for {plural(c, 'part')}" for o, c in given.items())
        raise InputError(f"{asked}. Give one figure for each part.")
    if not given and max_size is None and not memory:
        raise InputError(
            "say how to split: give a number of parts (-n, n_parts), cut points (--cut, "
            "cut_points), --max-size or --max-memory."
        )
    size = None if max_size is None else parse_size(max_size)
    count = next(iter(given.values()), None)
    return Goal(count, cuts, strategy, balance, paces, size, caps, bool(relay))


def _cuts(cut_points: object) -> tuple[tuple[str, ...], ...]:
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
        raise InputTypeError(f"speeds must be numbers, not {values!r}.")
    if not values or not all(0 < speed < math.inf for speed in values):
        raise InputError(f"speeds must be positive, one for each part, not {values!r}.")
    return tuple(map(float, values))
