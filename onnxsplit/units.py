"""Parsing and formatting sizes, rates, times and counts as people write them."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real

from .errors import InputError, InputTypeError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)", re.IGNORECASE | re.ASCII)
_RATE = re.compile(r"(.*?)(b|bits?|bytes?)(?:\s*/\s*s(?:ec)?|ps)", re.IGNORECASE | re.ASCII)


def parse_size(size: str | float) -> int:
    """Return the bytes in a size such as `2GB`, `2 GiB` or `1.5G`. A number is already bytes."""
    if isinstance(size, str):
        count = _bytes_in(" ".join(size.split()))
    elif isinstance(size, Real) and not isinstance(size, bool):
        if not -math.inf < size < math.inf:
            raise InputError(f"the size {size!r} is not a number of bytes. Give a finite one.")
        count = int(size)
    else:
        raise InputTypeError(f"a size is text such as '2GB' or a number of bytes, not {size!r}.")
    if count < 1:
        raise InputError(f"the size {size!r} is less than one byte. Give a larger one.")
    return count


def _bytes_in(text: str) -> int:
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(Fraction(number) * (1024 if binary else 1000) ** power)
    if re.search(r"\d,\d", text):
        raise InputError(
            f"the comma in the size {text!r} is ambiguous. "
            "Write decimals with a point (1.5GB), and give every size in a list its unit."
        )
    if re.fullmatch(r"[\d.]+", text):
        raise InputError(f"the size {text!r} has no unit. Write {text}MB or {text}GB, say.")
    raise InputError(f"cannot read the size {text!r}. Write it like 500MB, 1.5G or 2 GiB.")


def parse_bandwidth(rate: str | float) -> float:
    """Return a rate in bytes per second. A number is taken to be in that unit already.

    >>> parse_bandwidth("1GB/s"), parse_bandwidth("10 Gbit/s"), parse_bandwidth("800Mbps")
    (1000000000.0, 1250000000.0, 100000000.0)
    """
    if not isinstance(rate, str):
        return float(parse_size(rate))
    match = _RATE.fullmatch(rate.strip())
    if not match or not _SIZE.fullmatch(f"{match[1].strip()}B"):
        raise InputError(f"cannot read the bandwidth {rate!r}. Write it like 1GB/s or 10Gbit/s.")
    amount, unit = match.groups()
    if unit == "b" and not rate.strip().endswith("bps") and amount == amount.lower():
        raise InputError(f"the bandwidth {rate!r} may be in bits or bytes. Write GB/s or Gbit/s.")
    return parse_size(f"{amount}B") / (8 if unit == "b" or "bit" in unit.lower() else 1)


def format_size(count: float) -> str:
    return _scaled(count, ["B", "kB", "MB", "GB", "TB"])


def format_flops(count: float) -> str:
    return _scaled(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"])


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ["us", "ms", "s"])


def _scaled(amount: float, units: list[str]) -> str:
    """Format an amount in the most fitting of `units`, which rise by factors of 1000."""
    power = 0
    while amount >= 999.5 and power < len(units) - 1:
        amount, power = amount / 1000, power + 1
    digits = 0 if amount >= 99.95 or not power else 1 if amount >= 9.995 else 2
    return f"{amount:.{digits}f} {units[power]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """List the shapes of a model's first inputs.

    >>> format_shapes({"ids": (1, 8), "mask": (1, 8), "past": (1, 0, 64)})
    'ids [1, 8], mask [1, 8] and 1 more'
    """
    return first_few([f"{name} {list(shape)}" for name, shape in shapes.items()], 2)


def first_few(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """List some items, and count the rest.

    >>> first_few(["a", "b", "c", "d"], 2)
    'a, b and 2 more'
    """
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


def round_up_size(count: float) -> str:
    """Spell a size, rounded up to three digits, in a form that can be typed as an argument."""
    step = 10 ** max(len(str(math.ceil(count))) - 3, 0)
    return format_size(math.ceil(count / step) * step).replace(" ", "")
