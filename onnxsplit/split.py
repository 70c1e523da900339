"""The flow from a model to a parts folder, top to bottom."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from .arguments import check_choice
from .check import verify as verify_parts
from .devices import Libraries
from .draft import Draft
from .errors import InputError, VerificationError
from .feeds import FeedSource
from .graph.flow import Flow
from .graph.interface import input_ports
from .model.model import Model
from .model.read import ModelSource, is_unloaded, read_model
from .model.stream import write_files
from .model.write import ExternalData
from .parts.build import Part, build_parts
from .parts.describe import describe, encode_parts
from .parts.manifest import FolderPath
from .parts.publish import Destination
from .plan.goal import Balance, CutPoints, Size, Strategy, make_goal
from .plan.planner import Layout
from .plan.summary import summarise
from .progress import phase
from .refine import refine
from .report.view import Plan
from .rewrite.request import Rewrite
from .rewrite.twins import Twins
from .runtime.verdict import Verification
from .tune import tune
from .workload import Providers, Workload


@dataclass(frozen=True)
class SplitResult:
    plan: Plan
    files: list[Path]
    """All that was written: each part's files, then the manifest."""
    verification: Verification | None
    """None if it was turned off."""


@dataclass(frozen=True)
class Decision:
    """A settled plan, with all that is needed to carry it out."""

    original: Flow
    draft: Draft
    layout: Layout
    workload: Workload
    notes: list[str]

    def parts(self) -> list[Part]:
        return build_parts(self.layout.analysis, self.layout.shares)

    def plan(self) -> Plan:
        rewrites = [applied.summary for applied in self.draft.rewrites]
        divided = (each for each in self.draft.rewrites if each.request.cuts)
        pieces = [piece for applied in divided for piece in applied.pieces]
        with phase("summarise"):
            summary = summarise(self.layout, self.draft.goal, rewrites, pieces, self.notes)
        return Plan(**vars(summary))


def plan_split(
    model: ModelSource,
    n_parts: int | None = None,
    cut_points: CutPoints | None = None,
    **options: Any,
) -> Plan:
    """Choose cuts for a model, a path or a ModelProto, and write nothing.

    Give `n_parts`, or `cut_points` (each a tensor's name or a list of names), or a cap. The
    options are those of the command line: `strategy`, `balance`, `speeds`, `max_size`,
    `max_memory`, `profile`, `slice`, `dedupe`, `strip`, `relay`, `external_data`, `inputs`, `dims`,
    `providers` and `custom_ops`.
    """
    return decide(load(model), n_parts, cut_points, **options).plan()


def split_to_folder(
    model: ModelSource,
    folder: FolderPath,
    n_parts: int | None = None,
    cut_points: CutPoints | None = None,
    *,
    force: bool = False,
    verify: bool = True,
    **options: Any,
) -> SplitResult:
    """Split a model of any size into `folder`, with the options of `plan_split`.

    The folder appears whole or not at all. Parts that fail verification raise VerificationError,
    and are not kept. `force` replaces an earlier output.
    """
    source = load(model)
    if unloaded := [item.proto for item in source.weights if is_unloaded(item.proto)]:
        raise InputError(
            f"{len(unloaded)} weights of the ModelProto are in external data that was not loaded. "
            "Pass the model's path instead."
        )
    sources = [source.path, *source.data_files] if source.path else []
    destination = Destination(Path(folder), force, sources)
    decision = decide(source, n_parts, cut_points, **options)
    draft, verification = decision.draft, None
    with phase("build parts"):
        parts = decision.parts()
        encoded = encode_parts(parts, draft.external_data)
        manifest = describe(draft.analysis, parts, encoded, draft.rewrites, draft.goal.relay)
    plan, size = decision.plan(), sum(files.size for files in encoded)
    with destination.staged(manifest.files, size) as staging:
        write_files(staging, {name: data for part in encoded for name, data in part.files.items()})
        manifest.write(staging)
        if verify:
            expected = draft.analysis.model
            verification = verify_parts(
                staging, manifest, decision.original, expected, draft.rewrites, decision.workload
            )
            if verification.failed:
                raise VerificationError(
                    "the parts differ from the model, so they were not kept. To write them "
                    f"anyway, pass --no-verify.\n{verification}"
                )
    return SplitResult(plan, [Path(folder, name) for name in manifest.files], verification)


def load(model: ModelSource) -> Model:
    with phase("read"):
        return read_model(model)


def decide(
    model: Model,
    n_parts: int | None = None,
    cut_points: CutPoints | None = None,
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
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    providers: Providers | None = None,
    custom_ops: Libraries | None = None,
) -> Decision:
    goal = make_goal(n_parts, cut_points, strategy, balance, speeds, max_size, max_memory, relay)
    check_choice("external_data", external_data, get_args(ExternalData))
    if profile is not None and balance != "time":
        raise InputError("a profile holds times. Add --balance time.")
    workload = Workload.of(input_ports(model), inputs, dims, providers, custom_ops)
    original = workload.analyse(model)
    draft = Draft(original, goal, external_data, Twins(model.store))
    draft = draft.rewritten([Rewrite("strip")] * bool(strip) + [Rewrite("dedupe")] * bool(dedupe))
    draft, notes = refine(draft, slice, dedupe)
    if balance == "time":
        layout = tune(draft, workload, None if profile is None else Path(profile))
    else:
        layout = draft.layout
    return Decision(original.flow, draft, layout, workload, notes)
