"""`plan_split`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..export import genai
from ..graph.flow import Flow
from ..graph.interface import input_ports
from ..model.contexts import borrows_its_code, context_nodes
from ..model.folder import ModelFolder
from ..model.model import Model
from ..model.read import ModelSource, read_to_split
from ..model.write import ExternalData
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..plan.candidate import Candidate
from ..plan.goal import Balance, CutPoints, Goal, Names, Size, Strategy, make_goal
from ..plan.planner import choose_plan
from ..plan.timing_loop import save_new_profile
from ..probe.workload import Providers, Workload
from ..report.plan import Plan
from ..report.summary import summarise


class Planned(NamedTuple):
    """A model's data flow, its plan, and the companions that go with that."""

    source: Flow
    chosen: Candidate
    folder: ModelFolder | None


def plan_split(
    model: ModelSource,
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
    bandwidth: Size | Iterable[Size] | None = None,
    fill: bool = False,
    fix_dims: bool = False,
    roles: Mapping[str, str] | None = None,
    unsupported: Names | None = None,
    supported: Names | None = None,
    max_parts: int | None = None,
    bare: bool = False,
) -> Plan:
    """Choose cuts for a model, which is a file, a folder or a ModelProto, and write no parts.

    Args:
        n_parts: The number of parts. Give this, `cut_points`, `speeds` or a cap.
        cut_points: For each cut, the name of a tensor, a node or a scope, or a list of names.
        strategy: `single` for one tensor per boundary, `best` for the best balance, or `auto` for
            articulation points where they come within 15% of that.
        balance: What to even out: `size`, `flops` or measured `time`.
        speeds: Each device's relative speed.
        max_size: The most that a part's files may take: `"2GB"`, or a number of bytes.
        max_memory: The most estimated memory for a part: one size, or one for each device.
        profile: A file of node times to use or, if it does not exist, to save.
        slice: Divide operators that are too heavy for one part.
        dedupe: Store byte-identical weights once in each part.
        strip: Drop what inference never reads.
        relay: Have each part read only what the one before it emits.
        external_data: Whether weights go in a data file: `auto`, `always` or `never`.
        inputs: Feeds for estimates, timing and verification: a dict of arrays, or a path.
        dims: Instead of `inputs`, sizes for named dimensions.
        providers: Where to verify. Times are measured on the first.
        custom_ops: Libraries of custom operators.
        bandwidth: Of all links, or of each: `"10Gbit/s"`, or bytes a second.
        fill: With `max_memory`, give each device all that fits before the next gets any.
        fix_dims: Make the parts static, at the sizes of `dims` or `inputs`.
        roles: What some inputs are, where the graph does not show it: `{"valid": "mask"}`.
        unsupported: Operator types, nodes or scopes that must run on the CPU, or `"@FILE"`.
        supported: The only operator types that the accelerator has, or `"@FILE"`.
        max_parts: With either of those, give the lightest islands back to the CPU to keep to it.
        bare: Take no tokenizer and no configs along, from the model's folder.
    """
    source = read_to_split(model, bare)
    goal = make_goal(
        n_parts,
        cut_points,
        strategy=strategy,
        balance=balance,
        speeds=speeds,
        max_size=max_size,
        max_memory=max_memory,
        profile=profile,
        slice=slice,
        dedupe=dedupe,
        strip=strip,
        relay=relay,
        external_data=external_data,
        bandwidth=bandwidth,
        fill=fill,
        fix_dims=fix_dims,
        unsupported=unsupported,
        supported=supported,
        max_parts=max_parts,
    )
    workload = Workload.of(input_ports(source), inputs, dims, providers, custom_ops, roles)
    chosen = plan_model(source, goal, workload).chosen
    save_new_profile(chosen, workload)
    return summarise(chosen)


def plan_model(source: Model, goal: Goal, workload: Workload) -> Planned:
    """Return a plan that whatever loads its folder can run."""
    folder = genai.checked(source.folder, partial(genai.check_goal, goal))
    original = workload.analyse(source)
    chosen = choose_plan(original, goal, workload)
    folder = genai.checked(folder, partial(genai.check_cuts, chosen.partition))
    notes = [*chosen.notes, *_notes_on_contexts(chosen), *(folder.notes if folder else ())]
    if folder and folder.genai_config:
        notes += genai.caveats(folder.genai_config, input_ports(source))
    return Planned(original.flow, replace(chosen, notes=tuple(notes)), folder)


def _notes_on_contexts(chosen: Candidate) -> list[str]:
    flow = chosen.analysis.flow
    parts = chosen.partition.contents if context_nodes(flow.model) else ()
    return [
        f"The EPContext nodes of part {index} have their code in a main node of another part, and "
        "may not load without it. Cut elsewhere, or compile each part by itself."
        for index, contents in enumerate(parts)
        if borrows_its_code(flow.nodes[task] for task in contents.tasks)
    ]
