"""Which GPU each part of an export goes to."""

from collections.abc import Iterable

from ..arguments import listed, option, whole_number
from ..errors import InputError
from ..folder.manifest import Manifest
from ..ort.devices import count_gpus
from ..runtime.placement import shared_out


def choose_gpus(gpus: Iterable[int] | None) -> list[int]:
    """The default is those of this machine."""
    example = option("gpus", [0, 1, 2, 3])
    if gpus is None and not count_gpus():
        raise InputError(
            f"no NVIDIA GPU was found here. Name the target's with {example}, or pass "
            f"{option('to', 'boards')} for a folder for each part."
        )
    chosen = range(count_gpus()) if gpus is None else listed("gpus", gpus)
    if not chosen:
        raise InputError(f"the list of GPUs is empty. Name them like {example}.")
    return [whole_number("a GPU's number", gpu, least=0) for gpu in chosen]


def gpu_of_each_part(gpus: Iterable[int] | None, manifest: Manifest) -> list[int | None]:
    """A part that is `cpu_only` has none."""
    chosen = choose_gpus(gpus)
    placed = max(len(manifest.placed_parts), 1)
    if gpus is not None and len(chosen) > placed:
        split = f", or split the model with {option('n_parts', len(chosen))}"
        raise InputError(
            f"{len(chosen)} GPUs are named, but there are parts for only {placed}. "
            f"Name fewer{split if manifest.accelerator_share is None else ''}."
        )
    return shared_out(chosen[:placed], manifest)
