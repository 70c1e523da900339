"""How a piece of a run differs from the whole, as formulas in its sizes and positions.

=============== ============================ ================================================
The piece       The whole                    What varies
=============== ============================ ================================================
A micro-batch   The batch                    The number of rows, and which row comes first
A chunk         The step                     The numbers of past and of new tokens
One sequence    A batch of decode steps      The rows, and the slots that padding adds
=============== ============================ ================================================

An axis is *followed* if its size varies. A *slot* is a place on the axis of a KV cache that has one
for each past and new token.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from ...inputs.proofs import CHUNKS, DECODE_BATCHES, LEFT, MICRO_BATCHES

LONGEST = 2**24
"""The most tokens that a proof allows for. Up to here, float32 counts exactly."""
_LARGEST_SIZE = 2**31 - 1


class Variable(NamedTuple):
    """An unknown whole number."""

    name: str
    varies: bool = False
    """Whether it may be another in a piece than in the whole run."""
    least: float = 0
    is_data: bool = False
    """Whether it stands for a tensor's elements, and so is another number at each index."""


Term = tuple[Variable, ...]
"""A product of variables, in sorted order."""


class Formula:
    """A sum of terms, of which at least one has a variable. Anything less is a plain `int`."""

    __slots__ = ("_hash", "terms", "variables")

    def __init__(self, terms: Mapping[Term, int]) -> None:
        self.terms = terms
        self.variables = frozenset(variable for term in terms for variable in term)
        self._hash = hash(frozenset(terms.items()))

    def __add__(self, other: "Size") -> "Size":
        total = Counter(self.terms)
        total.update(terms_of(other))
        return _sum_of(total)

    def __mul__(self, other: "Size") -> "Size":
        if isinstance(other, int) and other == 1:
            return self
        total: Counter[Term] = Counter()
        for first, a in self.terms.items():
            for second, b in terms_of(other).items():
                total[tuple(sorted(first + second))] += a * b
        return _sum_of(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        spelled = (
            "*".join([*([str(number)] if number != 1 or not term else []), *(v.name for v in term)])
            for term, number in sorted(self.terms.items(), reverse=True)
        )
        return " + ".join(spelled)


Size = int | Formula


def formula(variable: Variable) -> Formula:
    return Formula({(variable,): 1})


def terms_of(size: Size) -> Mapping[Term, int]:
    return size.terms if isinstance(size, Formula) else {(): size} if size else {}


def variables_in(size: Size) -> frozenset[Variable]:
    return size.variables if isinstance(size, Formula) else frozenset()


def varies(size: Size) -> bool:
    return isinstance(size, Formula) and any(variable.varies for variable in size.variables)


def substituted(size: Size, values: Mapping[Variable, Size]) -> Size:
    if variables_in(size).isdisjoint(values):
        return size
    total: Size = 0
    for term, number in terms_of(size).items():
        total += prod((values.get(each, formula(each)) for each in term), start=number)
    return total


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """Divide exactly, or return None if that leaves a remainder for some values."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    if dividend == divisor:
        return 1
    result: Size = 0
    lowest, step = _leading(divisor)
    while dividend != 0:
        term, number = _leading(dividend)
        if number % step or Counter(lowest) - Counter(term):
            return None
        rest = tuple(sorted((Counter(term) - Counter(lowest)).elements()))
        part = _sum_of({rest: number // step})
        result, dividend = result + part, dividend - part * divisor
    return result


def _leading(size: Size) -> tuple[Term, int]:
    return max(terms_of(size).items(), key=lambda item: (len(item[0]), item[0]))


def _sum_of(terms: Mapping[Term, int]) -> Size:
    kept = {term: number for term, number in terms.items() if number}
    return Formula(kept) if any(kept) else kept.get((), 0)


Axis = tuple[Size, ...]
"""The factors of an axis's size, the outermost first, such as the rows and then 12 heads."""


class Interval(NamedTuple):
    """The least and the greatest that some values can be."""

    low: float
    high: float

    @property
    def is_point(self) -> bool:
        return self.low == self.high

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


ZERO, ONE, EITHER = Interval(0, 0), Interval(1, 1), Interval(0, 1)
FINITE, UNBOUNDED = Interval(-3.5e38, 3.5e38), Interval(-math.inf, math.inf)


def hull(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    return Interval(min(lows), max(highs))


class Slots(Enum):
    """Some of the slots, as one token sees them."""

    ALL = auto()
    PADDING = auto()
    EARLIER = auto()
    FROM_THE_PART = auto()
    FUTURE = auto()


class Pieces:
    """The sizes of a run, and which formulas of them are the same in each piece as in the whole."""

    def __init__(self, way: str, side: str, fixed_new: int | None, longest: int) -> None:
        """`side` has a decode batch's padding, and no sequence has more tokens than `longest`."""
        self.way, self.longest = way, longest
        self.side = side if way == DECODE_BATCHES else ""
        self.is_left_padded = self.side == LEFT
        self._rows = Variable("rows", way != CHUNKS, least=1)
        self._past = Variable("past", way != MICRO_BATCHES)
        self._new = Variable("tokens", way == CHUNKS, least=1)
        self.rows, self.past = formula(self._rows), formula(self._past)
        self.new: Size = 1 if way == DECODE_BATCHES else fixed_new or formula(self._new)
        self.total = self.past + self.new
        self.own_length = Variable("a row's length", least=1, is_data=True)
        self.length = formula(self.own_length) if way == DECODE_BATCHES else self.total
        """A row's tokens after the step, without any padding."""
        self.mask = Variable("the mask", is_data=True)
        self.fixed_mask = Variable("the mask of a fixed length", is_data=True)
        self.token, self.slot = self.index(self.new), self.index(self.total)
        self.hidden = Slots.PADDING if self.is_left_padded else Slots.FUTURE
        """The slots that only the whole has, and which must therefore have no effect."""
        has_hidden = way == CHUNKS or self.is_left_padded
        self.regions = (
            (self.hidden, Slots.EARLIER, Slots.FROM_THE_PART) if has_hidden else (Slots.ALL,)
        )
        self.thresholds: list[int] = []
        """Numbers of tokens up to which something that was denied might be allowed."""
        self._first_row = formula(Variable("the first row", varies=True))
        self._unknown: dict[Hashable, Formula] = {}
        self._axes: dict[Size, Axis] = {}
        self._covered: dict[Size, set[Size]] = defaultdict(set)
        self._steady_indices = {
            self.index(size): formula(Variable(f"aligned {size}")) - origin
            for size in (self.rows, self.new, self.total, self.past)
            if varies(size) and (origin := self.origin(size)) is not None
        }

    def index(self, size: Size) -> Variable:
        """Return the variable for the index along an axis of a size."""
        return Variable(f"index({size})", varies(size))

    def origin(self, size: Size) -> Size | None:
        """Return what to add to an index so that it names one element in every piece.

        Return None if the elements along an axis of this size have no such correspondence.
        """
        if not varies(size):
            return 0
        if size == self.rows:
            return self._first_row
        if self.way == CHUNKS and isinstance(size - self.new, int):
            return self.past
        if size == self.total or (size == self.past and self.way == DECODE_BATCHES):
            return -self.past if self.is_left_padded else 0
        return None

    def is_a_mask(self, variable: Variable) -> bool:
        return variable.name in (self.mask.name, self.fixed_mask.name)

    def is_steady(self, size: Size) -> bool:
        """Tell whether a formula gives an element the same value in its piece as in the whole."""
        return not varies(size) or not varies(substituted(size, self._steady_indices))

    def unknown(self, key: Hashable, varying: bool = False, is_data: bool = False) -> Formula:
        """Return a number of which nothing more is known. Equal keys give the same."""
        if key not in self._unknown:
            least = -math.inf if is_data else 0
            name = f"unknown {len(self._unknown)}"
            self._unknown[key] = formula(Variable(name, varying, least, is_data))
        return self._unknown[key]

    def axis_of(self, size: Size) -> Axis:
        """Return the axis of a size, with the factors that it has had elsewhere."""
        return self._axes.get(size, () if size == 1 else (size,))

    def remember(self, axis: Axis) -> None:
        if len(axis) > 1:
            self._axes[math.prod(axis)] = axis

    def clamped(self, size: Size, key: Hashable) -> Size:
        """Return the size of a slice that has `size` places, unless its tensor ends sooner."""
        self._covered[size].add(result := self.unknown(key))
        return result

    def broadcast(self, first: Size, second: Size) -> Size:
        """Return the size that two unequal ones broadcast to. Neither may vary."""
        for one, other in (first, second), (second, first):
            if isinstance(one, int) or other in self._covered[one]:
                return one
        members = frozenset({first, second, *self._covered[first], *self._covered[second]})
        self._covered[result := self.unknown(members)] |= members
        return result

    def bounds(self, size: Size, slots: Slots = Slots.ALL) -> Interval:
        """Return the bounds of a formula, where the index of the slots is among `slots`."""
        if isinstance(size, int):
            return Interval(size, size)
        if any(len(term) > 1 for term in size.terms):
            grows = min(size.terms.values()) > 0 and min(v.least for v in size.variables) >= 0
            least = sum(n * math.prod(v.least for v in term) for term, n in size.terms.items())
            return Interval(least, FINITE.high) if grows else FINITE
        linked = self._past, self._new, self.token, self.slot
        weights = [size.terms.get((variable,), 0) for variable in linked]
        values = [sum(map(int.__mul__, weights, corner)) for corner in self._corners(slots)]
        low: float = min(values) + size.terms.get((), 0)
        high: float = max(values) + size.terms.get((), 0)
        for variable in size.variables.difference(linked):
            ends = [size.terms[variable,] * end for end in self._range_of(variable, slots)]
            low, high = low + min(ends), high + max(ends)
        return Interval(max(low, FINITE.low), min(high, FINITE.high))

    def is_at_most(self, first: Size, second: Size) -> bool | None:
        """Compare two sizes, or return None if the answer depends on the run."""
        gap = second - first
        low, high = self.bounds(gap)
        if low >= 0 or high <= 0:
            return low >= 0
        if varies(gap) and self._rows not in variables_in(gap):
            self.thresholds.append(abs(terms_of(gap).get((), 0)))
        return None

    def _corners(self, slots: Slots) -> list[tuple[int, int, int, int]]:
        """Return the extremes of the past, the new tokens, a token's index and a slot's."""
        fewest = self.new if isinstance(self.new, int) else 1
        most = self.new if isinstance(self.new, int) else self.longest
        corners = []
        for past, new in (0, fewest), (self.longest - fewest, fewest), (0, most):
            for token in 0, new - 1:
                own = past + token
                ends = {
                    Slots.ALL: (0, past + new - 1),
                    Slots.FROM_THE_PART: (own,),
                    Slots.FUTURE: (own + 1, self.longest),
                }.get(slots, (min(0, own - 1), own - 1))
                corners += [(past, new, token, slot) for slot in ends]
        return corners

    def _range_of(self, variable: Variable, slots: Slots) -> Interval:
        if variable == self.mask and (slots != Slots.ALL or self.way != DECODE_BATCHES):
            return ZERO if slots == Slots.PADDING else ONE
        if self.is_a_mask(variable):
            return EITHER
        if variable == self.own_length:
            return Interval(1, self.longest)
        return FINITE if variable.is_data else Interval(variable.least, _LARGEST_SIZE)
