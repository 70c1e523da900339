"""Running all the checks on a parts folder, and collecting them into a verdict.

The parts' contents and the manifest's claims are checked first. If they hold, the outputs are
compared on each device. A model that carries caches or states is then also run in steps.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..arguments import option, worded
from ..errors import DeviceError, InputError, RunError, VerificationError
from ..folder.checksums import checksums_of, damage, record
from ..folder.manifest import Manifest
from ..inputs.proofs import Proof
from ..inputs.roles import given_in
from ..model.files.model import every_node
from ..model.graph.flow import Flow, input_ports
from ..model.graph.numerics import half_tolerance
from ..ort.devices import CPU, CUDA, Device, count_gpus
from ..ort.difference import BEYOND_ROUNDING, FINE_ROUNDING, OTHER_KERNELS
from ..progress import in_background
from ..split.plan.goal import Goal
from ..split.probe.workload import Workload
from ..split.rewrite.apply import REWRITERS
from .claims import (
    check_accelerators_parts,
    check_asked_sizes,
    check_declarations,
    check_genai_files,
    check_roles,
    check_sizes,
    check_wiring,
)
from .contents import check_alone, check_contents
from .forests import FORESTS
from .outputs import OutputCheck
from .runs import RejectedInputs, Runs, exact_settings, has_random_nodes
from .static_parts import as_it_was_split, check_fixed_shapes
from .steps import StepsCheck
from .verdict import CONTENTS, STEPS, CannotRun, Check, Inconclusive, Mismatch, Verification

_STEPS_IN_DEFAULT_SESSIONS_UP_TO = 2**30
"""The bytes of the largest model whose steps are first tried in default sessions.

A sequence has all parts open at once, and a default session may copy its weights.
"""


def verify_new(
    folder: Path, manifest: Manifest, source: Flow, workload: Workload, goal: Goal
) -> tuple[Verification, Manifest]:
    """Verify parts that were just written. Also return their manifest with checksums and proofs.

    Raise Contradicted if a run refutes a shape that they declare, so that the caller can write them
    again.
    """
    with in_background(partial(checksums_of, folder, manifest.checksummed_files)) as checksums:
        verification, proofs = run_checks(folder, manifest, source, workload, goal)
        return verification, replace(manifest, checksums=checksums(), proofs=proofs)


def verify_stored(
    folder: Path, manifest: Manifest, source: Flow | None, workload: Workload
) -> Verification:
    """Verify a folder that was written earlier. Without a `source`, only damage can be found."""
    _check_rewrites_are_known(manifest)
    verification = _verify_stored(folder, manifest, source, workload)
    first, *others = verification.checks
    if manifest.is_edited and first.status == "failed":
        compare = worded("compare_folders", "onnxsplit compare")
        detail = f"{first.detail}. If you converted it, `{compare}` measures the loss."
        return Verification((replace(first, detail=detail), *others))
    return verification


def _verify_stored(
    folder: Path, manifest: Manifest, source: Flow | None, workload: Workload
) -> Verification:
    """Verify the parts and their checksums, and record those if the manifest awaits them."""
    if source is None:
        found = checksums_of(folder, manifest.checksummed_files if manifest.checksums else ())
        damaged = damage(folder, manifest, found)
        return Verification((_without_the_model(folder, manifest, damaged),))
    names = () if manifest.checksums is None else manifest.checksummed_files
    with in_background(partial(checksums_of, folder, names)) as checksums:
        verification, proofs = run_checks(folder, manifest, source, workload)
        if verification.failed:  # a failed check says more than a checksum can
            return verification
        if damaged := damage(folder, manifest, checksums()):
            return _failed(damaged)
        record(folder, manifest, checksums(), proofs)
    return verification


def run_checks(
    folder: Path,
    manifest: Manifest,
    source: Flow,
    workload: Workload,
    goal: Goal | None = None,
) -> tuple[Verification, dict[str, Proof]]:
    """Run every check, and return the verdict with the proof of each way of running in pieces.

    `goal` is given only for parts that were just made for it. Their manifest's roles were then just
    found from the model.
    """
    declared, asked = input_ports(source.model), workload
    source, workload = as_it_was_split(source, manifest, workload)
    try:
        rewritten = check_contents(folder, manifest, source)
        check_wiring(manifest)
        check_genai_files(folder, manifest)
        roles = manifest.current_roles
        if roles is None or roles.carried or goal is None:
            found = replace(workload, corrections=given_in(manifest.roles)).find_roles(source)
            check_roles(manifest, found)
            roles = roles or found
        if goal and goal.relay != manifest.relay:
            raise VerificationError(f"the parts are not wired as {option('relay')} asks")
        if goal and goal.unsupported:
            check_accelerators_parts(folder, manifest, goal.unsupported)
        if goal and goal.fix_dims:
            check_asked_sizes(manifest, declared, asked.dims, asked.feeds(roles))
        if rewritten and rewritten.fixed_shapes:
            check_fixed_shapes(source, roles, rewritten.fixed_shapes, workload)
    except VerificationError as error:
        return _failed(str(error)), {}
    reorders_sums = bool(rewritten and rewritten.reorders_sums)
    # Threads change the order in which a forest adds its votes, and so how ties fall.
    threads = (
        1 if reorders_sums and any(n.op_type in FORESTS for n in every_node(source.model)) else None
    )
    runs = Runs(folder, manifest, source, roles, workload)
    steps = StepsCheck(manifest, roles, runs, workload.prover(source, roles))
    outputs = OutputCheck(
        runs,
        source.model,
        replace(exact_settings(source, workload), threads=threads),
        max(
            half_tolerance(source.model, manifest.part_ports), FINE_ROUNDING if reorders_sums else 0
        ),
        partial(check_declarations, manifest) if goal else None,
        None if roles.carried else steps.try_rows,
    )
    devices = workload.providers or ([CPU, CUDA] if count_gpus() else [CPU])
    same = "every node and weight is the model's, byte for byte"
    if manifest.rewrites:
        same = "every output traces to the model's nodes and weights, byte for byte"
    on_devices = [_check(outputs, device, workload) for device in devices]
    in_steps: list[Check] = []
    if roles.carried and not Verification(tuple(on_devices)).failed:
        on_devices, in_steps = _with_steps(steps, outputs, devices, on_devices)
    elif claim := steps.false_claim():
        in_steps = [Check(STEPS, "failed", claim)]
    if not workload.providers and CUDA not in devices:
        on_devices.append(Check(CUDA.name, "not run", "this machine has no NVIDIA GPU"))
    checks = [Check(CONTENTS, "passed", same), *on_devices, *in_steps]
    try:
        if not Verification(tuple(checks)).failed:  # a failed check says more than a size can
            check_sizes(folder, manifest)
    except VerificationError as error:
        return _failed(str(error)), {}
    return Verification(tuple(checks)), steps.proofs


def _failed(difference: str) -> Verification:
    return Verification((Check(CONTENTS, "failed", difference),))


def _with_steps(
    steps: StepsCheck, outputs: OutputCheck, devices: Sequence[Device], checks: Sequence[Check]
) -> tuple[list[Check], list[Check]]:
    """Run steps on the CPU and on CUDA. Return the devices' `checks`, and the check of steps.

    CUDA's own check says how its steps went. They stand for the CPU's if that cannot run the model.
    """
    in_steps, on_devices = _check_steps(steps, outputs), []
    for device, check in zip(devices, checks, strict=True):
        if device.memory == "cuda" and device.name in outputs.accepted:
            there = _check_steps_on(device, steps, outputs)
            if check.status == there.status == "passed" and not outputs.ran_on_the_cpu:
                in_steps = replace(there, detail=f"on {device.name}, {there.detail}")
            status = "failed" if there.status == "failed" else check.status
            check = Check(
                check.name, status, f"{check.detail}; steps {there.status}: {there.detail}"
            )
        on_devices.append(check)
    return on_devices, [in_steps]


def _check_steps_on(device: Device, steps: StepsCheck, outputs: OutputCheck) -> Check:
    """Run a sequence on GPUs, where it takes other kernels than a single run, and rounds apart."""
    example = outputs.accepted[device.name]
    describe = partial(steps.describe_match_on, device, example, outputs.optimised)
    try:
        with suppress(Mismatch):
            return Check(STEPS, "passed", describe(outputs.tolerance_on(device)))
        return Check(STEPS, "not run", f"{describe(BEYOND_ROUNDING)}, which rounding may explain")
    except CannotRun as error:
        return Check(STEPS, "failed", str(error))
    except Mismatch as error:
        if device.name in outputs.like_the_cpu and not has_random_nodes(outputs.model):
            return Check(STEPS, "failed", str(error))
        return Check(STEPS, "not run", f"single runs there differ from the CPU's too, and {error}")
    except (Inconclusive, RunError, DeviceError) as error:
        return Check(STEPS, "not run", str(error))


def _check_steps(steps: StepsCheck, outputs: OutputCheck) -> Check:
    """Compare a sequence with the model. A mismatch proves nothing if the model's runs vary."""
    try:
        match = _describe_steps(steps, outputs)
    except (Inconclusive, RunError) as error:
        return Check(STEPS, "not run", str(error))
    except Mismatch as error:
        if outputs.unsteady or has_random_nodes(outputs.model):
            return Check(STEPS, "not run", f"the model's outputs vary from run to run, and {error}")
        return Check(STEPS, "failed", str(error))
    claim = steps.false_claim()
    return Check(STEPS, "failed", claim) if claim else Check(STEPS, "passed", match)


def _describe_steps(steps: StepsCheck, outputs: OutputCheck) -> str:
    """Say how closely a sequence matches the model, or raise Mismatch, Inconclusive or RunError.

    Steps take many runs, which are far faster in default sessions, so a small model tries those
    first. If they show no match, exact sessions decide.
    """
    describe = partial(steps.describe_match, outputs.cpu_reference)
    if outputs.model.size <= _STEPS_IN_DEFAULT_SESSIONS_UP_TO:
        with suppress(Mismatch, Inconclusive, RunError):
            return describe(outputs.optimised, max(outputs.tolerance, OTHER_KERNELS))
    return describe(outputs.exact, outputs.tolerance)


def _check(outputs: OutputCheck, device: Device, workload: Workload) -> Check:
    """Compare the outputs on a device. Raise InputError if the model refuses the given inputs."""
    try:
        return Check(device.name, "passed", outputs.describe_match(device))
    except Mismatch as error:
        return Check(device.name, "failed", str(error))
    except (Inconclusive, DeviceError) as error:
        if isinstance(error, RejectedInputs) and workload.inputs is not None and device.is_cpu:
            raise InputError(str(error)) from error
        return Check(device.name, "not run", str(error))


def _without_the_model(folder: Path, manifest: Manifest, damaged: str | None) -> Check:
    """Return the contents check when the model is missing: failed if damaged, and else not run."""
    try:
        check_alone(folder, manifest)
        check_genai_files(folder, manifest)
    except VerificationError as error:
        damaged = damaged or str(error)
    if damaged:
        return Check(CONTENTS, "failed", damaged)
    intact = "the files match their checksums, but " if manifest.checksums else ""
    where = f"is not at {manifest.source!r}" if manifest.source else "is not named in the manifest"
    return Check(CONTENTS, "not run", f"{intact}the model {where}. Pass {option('model')}.")


def _check_rewrites_are_known(manifest: Manifest) -> None:
    """Raise InputError if the manifest lists an unknown kind of rewrite, or a later version."""
    for entry in manifest.rewrites:
        known = REWRITERS.get(entry.kind)
        if known is None or entry.version > known.version:
            raise InputError(
                f"the manifest lists version {entry.version} of the rewrite {entry.kind!r}, which "
                "this onnxsplit does not know. Upgrade onnxsplit."
            )
