"""`plan_split`: choosing a model's cuts, with no part written."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, get_args

from ..arguments import check_choice, option
from ..export import genai
from ..model.files.companions import ModelFolder
from ..model.files.data_files import borrows_its_code, context_nodes
from ..model.files.model import Model
from ..model.files.read import ModelSource, read_to_split
from ..model.files.write import ExternalData
from ..model.graph.flow import Flow, input_ports
from ..ort.devices import cuda_works
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..progress import showing_progress
from ..report.summary import Plan, summarise
from ..split.plan.candidate import Candidate
from ..split.plan.goal import (
    Balance,
    CutPoints,
    Goal,
    Names,
    Options,
    Size,
    Strategy,
    make_goal,
    options_among,
)
from ..split.plan.planner import choose_plan
from ..split.plan.timing_loop import save_new_profile
from ..split.probe.workload import EstimateFor, Providers, Workload
from .timer import timer


class Planned(NamedTuple):
    """The data flow of a model before any rewrite, its plan, and the companions to copy."""

    original: Flow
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
    estimate_for: EstimateFor | None = None,
    bare: bool = False,
    progress: bool = False,
) -> Plan:
    """Choose where to cut a model, and write no parts.

    Say how many parts with `n_parts`, `cut_points`, `speeds`, a cap, or the operators that an
    accelerator lacks. A size is text such as ``"2GB"`` or ``"1.5 GiB"``, or a number of bytes.

    Args:
        model: The path of an ``.onnx`` file or of a model's folder, or a ``ModelProto``. It is
            never changed.
        n_parts: The number of parts.
        cut_points: For each cut, the name of a tensor, a node or a scope, or a list of names.
        strategy: ``"single"`` for one tensor at each boundary, ``"best"`` for the best balance, or
            ``"auto"`` for articulation points where they come within 15% of that.
        balance: What to even out: ``"size"``, ``"flops"`` or measured ``"time"``.
        speeds: Each device's relative speed.
        max_size: The most that a part's files may take.
        max_memory: The most estimated memory for a part: one size, or one for each device.
            ``"auto"`` plans for the memory that is free on this machine's GPUs, as `load` does.
        profile: A file of node times to use or, if it does not exist, to save.
        slice: Divide operators that are too heavy for one part.
        dedupe: Store byte-identical weights once in each part.
        strip: Drop what inference never reads.
        relay: Have each part read only what the one before it emits.
        external_data: Whether weights go in a data file: ``"auto"``, ``"always"`` or ``"never"``.
        inputs: Feeds for estimates, timing and verification: a dict of arrays, or the path of an
            ``.npz``, an ``.npy`` or an ONNX ``test_data_set`` folder. By default they are made up.
        dims: Instead of `inputs`, sizes for named dimensions.
        providers: Where to verify, such as ``["cpu", "cuda"]``. Times are measured on the first.
        custom_ops: The paths of libraries of custom operators.
        bandwidth: The speed of all links, or of each: ``"10Gbit/s"``, or bytes a second.
        fill: With `max_memory`, give each device all that fits before the next gets any.
        fix_dims: Make the parts static, at the sizes of `dims` or `inputs`.
        roles: What some inputs are, where the graph does not show it: ``{"valid": "mask"}``.
        unsupported: Operator types, nodes or scopes that must run on the CPU, or ``"@FILE"``.
        supported: The only operator types that the accelerator has, or ``"@FILE"``.
        max_parts: With either of those, give the accelerator's lightest parts back to the CPU,
            until there are this many parts at most.
        estimate_for: The device to estimate memory for: ``"cpu"`` or ``"cuda"``. The default is
            CUDA if `providers` names it or, where they are not given, if it works here.
        bare: Take no tokenizer and no configs along from the model's folder.
        progress: Show each phase on stderr.

    Returns:
        The plan, which prints as a table.

    Raises:
        InputError: The model cannot be read, or an option cannot be used.
        InfeasibleError: No plan meets the options. The message names the nearest that can be met.
        DeviceError: The balance is by time, and the device to measure on is not there.
        RunError: The balance is by time, and onnxruntime cannot run the model.

    Example:
        >>> import onnxsplit
        >>> plan = onnxsplit.plan_split(onnxsplit.demo_model(), cut_points=["layer3"])
        >>> plan.boundaries
        (('layer3.out', 'mask_bias'),)
    """
    options = options_among(locals())
    with showing_progress(progress):
        source = read_to_split(model, bare)
        goal = make_goal(source, n_parts, cut_points, options)
        workload = workload_of(source, options)
        _, chosen, origin = plan_model(source, goal, workload)
        save_new_profile(chosen, workload)
        return summarise(chosen, origin)


def workload_of(source: Model, options: Options) -> Workload:
    """Check the options that say what a model is to be run with."""
    workload = Workload.of(
        input_ports(source),
        options["inputs"],
        options["dims"],
        options["providers"],
        options["custom_ops"],
        options["roles"],
    )
    if (device := options["estimate_for"]) is not None:
        check_choice(option("estimate_for"), device, get_args(EstimateFor))
    return replace(workload, estimate_for=device)


def plan_model(source: Model, goal: Goal, workload: Workload) -> Planned:
    """Plan a model, within the limits of onnxruntime-genai if the model's folder is for that.

    A caller who named only a file has not asked for genai. The plan is then not limited, and
    genai's config is left behind if genai could not run the parts.
    """
    folder = genai.checked(source.folder, partial(genai.check_goal, goal, input_ports(source)))
    if folder and folder.genai_config and not folder.is_implied:
        goal = replace(goal, caches_may_cross=False)
    if goal.machine == () and not workload.estimate_for:  # `providers` say only where to verify
        workload = replace(workload, estimate_for="cuda" if cuda_works() else "cpu")
    original = workload.analyse(source)
    chosen = choose_plan(original, goal, workload, partial(timer, workload))
    folder = genai.checked(folder, lambda config: genai.check_cuts(chosen.partition))
    notes = [
        *chosen.notes,
        *_notes_on_contexts(chosen),
        *(folder.notes if folder else ()),
    ]
    if folder and folder.genai_config:
        notes += genai.caveats(folder.genai_config, input_ports(source))
    return Planned(original.flow, replace(chosen, notes=tuple(notes)), folder)


def _notes_on_contexts(chosen: Candidate) -> list[str]:
    """Return a note for each part whose EPContext nodes have their code in another part."""
    flow = chosen.analysis.flow
    parts = chosen.partition.contents if context_nodes(flow.model) else ()
    return [
        f"The EPContext nodes of part {index} have their code in a main node of another part, and "
        "may not load without it. Cut elsewhere, or compile each part by itself."
        for index, contents in enumerate(parts)
        if borrows_its_code(flow.nodes[task] for task in contents.tasks)
    ]
