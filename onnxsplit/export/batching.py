"""Proving that a server may batch any requests at each part, along the first axis of every port."""

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from ..arguments import option
from ..errors import InfeasibleError, InputError, RunError
from ..folder.manifest import Manifest, part_source
from ..graph.flow import Flow
from ..inputs.proofs import NOT_FIRST, Proof, odd_axes
from ..ort.devices import CPU
from ..ort.ports import Port
from ..ort.stage import Stage
from ..parts.roles import graph_of_parts, roles_from_parts
from ..probe.samples import shapes_of
from ..probe.workload import Workload
from ..runtime.batches import try_rows
from ..runtime.chain import Chain
from ..runtime.comparison import NoTrial
from ..runtime.placement import open_all
from ..verify.runs import exact_settings


def check_batching(folder: Path, manifest: Manifest, ports: Sequence[Port]) -> None:
    """Raise InputError, with the cause, unless the rows of all `ports` are proven independent.

    Each part may batch other requests than the part before it, so the boundaries count too.
    """
    roles = manifest.current_roles or roles_from_parts(folder, manifest, {})
    flow = Flow(graph_of_parts(folder, manifest))
    for port in (port for port in ports if not port.shape or isinstance(port.shape[0], int)):
        _refuse_port(port.name, manifest)
    workload = Workload.of(manifest.inputs)
    faults = workload.prover(flow, roles).why_not_batched([port.name for port in ports])
    for name, fault in faults.items():
        if fault == NOT_FIRST:
            _refuse_port(name, manifest)
        _refuse(f"the rows of {name!r} are not shown to be independent, as {fault}")
    shown = Proof(axes={port.name: 0 for port in ports if port.name not in roles.by_name})
    settings, sampler = exact_settings(flow, workload), workload.sampler(flow, roles)
    openers = [
        partial(Stage, part_source(folder, part), part.files[0], CPU, settings)
        for part in manifest.parts
    ]
    try:
        with closing(Chain(manifest, open_all(openers))) as chain:
            for sample in (each for each in sampler.candidates() if not odd_axes(roles, each)):
                sampler.check(shapes_of(sample), 3 / roles.rows_in(sample))
                with suppress(NoTrial):
                    run = partial(chain.outputs_for, names=list(chain.emitter))
                    proof = try_rows(run, roles, dict(sample), roles.tolerance, shown)
                    break
            else:
                raise NoTrial("it takes no made-up batch")
    except (RunError, NoTrial, InfeasibleError) as error:
        _refuse(f"its rows cannot be tried on the CPU ({str(error).rstrip('.')})")
    if fault := proof.why_not(shown.axes):
        _refuse(fault)


def _refuse_port(name: str, manifest: Manifest) -> NoReturn:
    if any(name == port.name for port in (*manifest.inputs, *manifest.outputs)):
        _refuse(f"{name!r} {NOT_FIRST}")
    raise InputError(
        f"Triton cannot batch these parts: {name!r}, which crosses a cut, {NOT_FIRST}. Split the "
        f"model again, with {option('cut_points')} at another place, or leave out "
        f"{option('max_batch')}."
    )


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"Triton cannot batch this model: {cause}. Leave out {option('max_batch')}.")
