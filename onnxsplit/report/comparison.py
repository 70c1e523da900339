"""The result of `compare_folders`: the accuracy that each converted part has lost."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ..arguments import option
from ..units import plural
from .text import columns, printable, wrapped


@dataclass(frozen=True)
class ComparedPart:
    """How far one edited part is from the original.

    Each error is the largest in any tensor and sample, as a share of that tensor's range. For
    labels and indices it is the share that differ. It is infinite where a shape differs or a number
    has become NaN or infinite. Beside each error is the signal-to-noise ratio of the noisiest
    tensor, in dB, or None if no number differs.

    Attributes:
        file: The part's file in the edited folder.
        alone: The error in its outputs when it is fed the true inputs.
        alone_db: The ratio that goes with `alone`.
        chained: The error in its outputs when the edited parts before it feed it.
        chained_db: The ratio that goes with `chained`.
        at_outputs: The error in the model's outputs when this is the only edited part.
        at_outputs_db: The ratio that goes with `at_outputs`.
    """

    file: str
    alone: float
    alone_db: float | None
    chained: float
    chained_db: float | None
    at_outputs: float
    at_outputs_db: float | None


@dataclass(frozen=True)
class Comparison:
    """The errors of some edited parts. It prints as a table, and gives no verdict.

    Attributes:
        parts: The errors of each part, in running order.
        error: The error in the model's outputs through all the edited parts.
        error_db: The signal-to-noise ratio that goes with `error`.
        samples: The number of samples that were run.
        generated: Whether the sample was made up, since none was given.
        notes: For each part with an infinite error, a sentence on the tensor and the cause.
    """

    parts: tuple[ComparedPart, ...]
    error: float
    error_db: float | None
    samples: int
    generated: bool
    notes: tuple[str, ...] = ()

    @property
    def worst(self) -> int | None:
        """The index of the part that alone harms the outputs most, or None if no part differs.

        Among parts that harm them equally, it is the one with the largest finite error `alone`.
        """
        harm = [(p.at_outputs, p.alone if p.alone < math.inf else 0) for p in self.parts]
        differing = (index for index, part in enumerate(self.parts) if part.alone)
        return max(differing, key=harm.__getitem__, default=None)

    def to_dict(self) -> dict[str, Any]:
        """Convert the comparison to what ``onnxsplit compare --json`` prints.

        Returns:
            The attributes and `worst`. JSON has no infinity, so that becomes None.
        """
        return asdict(self, dict_factory=_finite) | {"worst": self.worst}

    def __str__(self) -> str:
        rows = [["part", "alone", "", "chained", "", "at the outputs", ""]]
        rows += [
            [
                str(index),
                *_cells(part.alone, part.alone_db),
                *_cells(part.chained, part.chained_db),
                *_cells(part.at_outputs, part.at_outputs_db),
            ]
            for index, part in enumerate(self.parts)
        ]
        remarks = [line for remark in self._remarks() for line in wrapped(remark)]
        return "\n".join([*columns(rows, ">" * 7), "", *remarks])

    def _remarks(self) -> list[str]:
        remarks = [
            f"Each error is the largest on {plural(self.samples, 'sample')}, as a share of its "
            "tensor's range. More dB is less noise.",
            *self.notes,
        ]
        if self.generated:
            remarks.append(f"The sample was made up. Give real ones with {option('inputs')}.")
        if self.worst is None:
            return [*remarks, "No part differs on those."]
        worst = self.parts[self.worst]
        if (unranked := sum(part.at_outputs == math.inf for part in self.parts)) > 1:
            return [
                *remarks,
                f"{unranked} parts each change an output's shape or make it NaN, so the outputs "
                f"cannot rank them. Going by their finite errors under `alone`, the worst is part "
                f"{self.worst}, {printable(worst.file)}.",
            ]
        if worst.at_outputs == math.inf:
            return [*remarks, f"Worst: part {self.worst}, {printable(worst.file)}."]
        return [
            *remarks,
            f"Worst: part {self.worst}, {printable(worst.file)}. Alone it moves the outputs "
            f"by {_share(worst.at_outputs)}, and all parts together by {_share(self.error)}.",
        ]


def _cells(error: float, decibels: float | None) -> list[str]:
    return [_share(error), "" if decibels is None else f"{decibels:.1f} dB"]


def _share(error: float) -> str:
    return "0" if not error else f"{100 * error:.3g}%" if error < math.inf else "infinite"


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: None if value in (math.inf, -math.inf) else value for name, value in fields}
