"""Which GPU each part of an export goes to."""

from collections.abc import Iterable

from ..arguments import listed, option, whole_number
from ..errors import InputError
from ..ort.devices import count_gpus
from ..runtime.placement import shared_out


def choose_gpus(gpus: Iterable[int] | None) -> list[int]:
    """The default is those of this machine."""
    example = option("gpus", [0, 1, 2, 3])
    if gpus is None and not count_gpus():
        raise InputError(f"no NVIDIA GPU was found here. Name the target's with {example}.")
    chosen = range(count_gpus()) if gpus is None else listed("gpus", gpus)
    if not chosen:
        raise InputError(f"the list of GPUs is empty. Name them like {example}.")
    return [whole_number("a GPU's number", gpu, least=0) for gpu in chosen]


def gpu_of_each_part(gpus: Iterable[int] | None, n_parts: int) -> list[int]:
    chosen = choose_gpus(gpus)
    if gpus is not None and len(chosen) > n_parts:
        raise InputError(
            f"{len(chosen)} GPUs are named, but there are parts for only {n_parts}. "
            f"Name fewer, or split the model with {option('n_parts', len(chosen))}."
        )
    return shared_out(chosen[:n_parts], n_parts)
