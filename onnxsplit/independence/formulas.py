"""Polynomials with whole coefficients, in which sizes, lengths and positions are followed."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import NamedTuple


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
