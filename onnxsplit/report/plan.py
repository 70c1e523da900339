"""The plan that callers see, which shows itself as a table, a picture, a page or JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from .figures import PlanFigures
from .page import plan_html, plan_page
from .table import headline, plan_table
from .text import html_text


@dataclass(frozen=True, repr=False)
class Plan(PlanFigures):
    """The chosen cuts. It prints as a table, and shows as a picture in a notebook.

    Attributes:
        model: The model's name.
        size: The bytes of the model's nodes and weights.
        balance: What was evened out: ``"size"``, ``"flops"`` or ``"time"``.
        parts: A `PlannedPart` for each part, in running order.
        boundaries: For each cut, the names of the tensors that cross it, the main one first.
        heaviest: The heaviest part's load, over its speed and with its links. It is in bytes, FLOPs
            or seconds, as `balance` says.
        lower_bound: A load that the heaviest part reaches in every plan of as many parts.
        held_by: The node or weight that keeps the lower bound above an even share, or None.
        speedup: The predicted throughput of the pipeline, over the model's on a device of speed 1.
        input_shapes: The shapes at which costs and memory were estimated.
        rewrites: A sentence for each change that was made to the model's nodes.
        notes: Sentences on what the plan assumed, and on what would improve it.
        outline: The running totals that the picture draws. Its layout may change.
        cuts: A `PlannedCut` for each cut.
        context: For a decoder, the tokens at which memory was estimated. Otherwise None.
        proven_best: Whether no order of the same nodes has a plan that is over 0.1% lighter.
        accelerator_share: In a plan for an accelerator, the share of the FLOPs that it runs.
            Otherwise None.
        estimate_for: The device that memory was estimated for: ``"cpu"`` or ``"cuda"``.
        companions: The tokenizer, config and licence files that are copied with the parts.
        left_behind: The other files and subfolders in the model's folder.
    """

    def to_dict(self) -> dict[str, Any]:
        """Convert the plan to what JSON can hold.

        Returns:
            The attributes and `gap`, but not the `outline`.
        """
        content = asdict(self) | {"gap": self.gap}
        del content["outline"]
        return content

    def to_html(self, verification: object = None) -> str:
        """Draw the plan in a page that needs no other file.

        Args:
            verification: A `Verification`, or any text, to show as the verdict.

        Returns:
            The page's HTML.
        """
        return plan_page(self, "NOT VERIFIED" if verification is None else str(verification))

    def __str__(self) -> str:
        return plan_table(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<div><b>{html_text(headline(self))}</b>{plan_html(self)}</div>"
