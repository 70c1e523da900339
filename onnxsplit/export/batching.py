"""Proving that a server may batch any requests at each part, along the first axis of every port."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np

from ..arguments import option
from ..errors import InfeasibleError, InputError, RunError
from ..folder.manifest import Manifest, part_path
from ..graph.flow import Flow
from ..inputs.made_up import take_rows, varied
from ..inputs.plain import hidden_in
from ..inputs.proofs import ROWS, Proof
from ..inputs.roles import MASK, Roles
from ..ort.devices import CPU
from ..ort.ports import Port
from ..ort.stage import Stage
from ..ort.values import Values, shape_of
from ..parts.roles import graph_of_parts
from ..probe.sampler import Sampler
from ..probe.samples import shapes_of
from ..probe.workload import Workload
from ..runtime.divisions import roles_of, single_axes
from ..runtime.portions import judge, limits_for
from ..runtime.trials import NoTrial, Run, try_rows
from ..verify.runs import exact_settings

_MOST_ROWS_TRIED = 32


def check_batching(folder: Path, manifest: Manifest, ports: Sequence[Port], max_batch: int) -> None:
    """Raise InputError, with the cause, unless the rows of all `ports` are proven independent.

    Each part may batch other requests than the part before it, so the boundaries are tried too.
    """
    roles = roles_of(folder, manifest, {})
    for port in ports:
        role = roles.by_name.get(port.name)
        is_batched = role is None or (role.batch, role.per_row) == (0, 1)
        if not (is_batched and port.shape and not isinstance(port.shape[0], int)):
            _refuse_port(port.name, manifest)
    outputs = [port.name for port in manifest.outputs]
    if fault := manifest.divisions.get(ROWS, Proof(True)).fault_for(outputs):
        _refuse(f"in micro-batches, {fault}")
    made = [port.name for port in ports if port.name not in roles.by_name]
    flow = Flow(graph_of_parts(folder, manifest))
    settings = exact_settings(flow, workload := Workload.of(manifest.inputs))
    try:
        with ExitStack() as stack:
            stages = [
                stack.enter_context(closing(Stage(path, path.name, CPU, settings)))
                for path in (part_path(folder, entry) for entry in manifest.parts)
            ]
            run = partial(_all_ports, manifest, roles, stages, made)
            proof = _try(run, roles, workload.sampler(flow, roles), max_batch)
    except (RunError, NoTrial, InfeasibleError) as error:
        _refuse(f"its rows cannot be tried on the CPU ({str(error).rstrip('.')})")
    if fault := proof.unproven(made):
        _refuse(f"its rows are not proven apart: {fault}")
    for name in (name for name in made if proof.joins[name] != 0):
        _refuse_port(name, manifest)


def _try(run: Run, roles: Roles, sampler: Sampler, max_batch: int) -> Proof:
    """Return the proof of independent rows from the first sample that allows a trial."""
    rows = min(max_batch, _MOST_ROWS_TRIED) if roles.batch_is_guessed else 0
    for sample in (each for each in sampler.candidates() if not single_axes(roles, each)):
        sampler.check(shapes_of(sample), max(rows, 3) / roles.rows_in(sample))
        batch = take_rows(roles, sample, [0, 1, 2])
        for mask in (each for each in roles.of_kind(MASK) if batch[each.name].ndim > 1):
            batch[mask.name][0, ..., -1] = hidden_in(mask, batch[mask.name])  # a padded row
        with suppress(NoTrial):
            proof = try_rows(run, roles, batch, roles.tolerance)
            if rows > 3:
                for name, fault in _try_many_rows(run, roles, batch, rows).faults.items():
                    proof = proof.refuting([name], fault)
            return proof
    raise NoTrial("it takes no made-up batch of unlike rows")


def _try_many_rows(run: Run, roles: Roles, batch: Values, rows: int) -> Proof:
    """Compare a batch of `rows` rows with each row alone.

    If the first axis is really time, its places may affect each other only from further apart than
    three rows show.
    """
    random, repeated = np.random.default_rng(0), take_rows(roles, batch, list(range(rows)))
    many = {name: varied(roles.by_name[name], each, random) for name, each in repeated.items()}
    alone = [run(take_rows(roles, many, [row])) for row in range(rows)]
    portions = {name: [each[name] for each in alone] for name in alone[0]}
    return judge(run(many), portions, limits_for(roles, roles.tolerance), "the whole batch's")


def _all_ports(
    manifest: Manifest, roles: Roles, stages: Sequence[Stage], made: Sequence[str], feeds: Values
) -> Values:
    """Run the parts and return the values `made`, each of which must have the batch first."""
    values, rows = dict(feeds), roles.rows_in(feeds)
    for stage, part in zip(stages, manifest.parts, strict=True):
        values |= stage.run_to_host(
            {p.name: values[p.name] for p in part.inputs if p.name in values}
        )
    for name in (name for name in made if shape_of(values[name])[:1] != (rows,)):
        _refuse_port(name, manifest)
    return {name: values[name] for name in made}


def _refuse_port(name: str, manifest: Manifest) -> NoReturn:
    cause = "does not have the batch as its first axis"
    if any(name == port.name for port in (*manifest.inputs, *manifest.outputs)):
        _refuse(f"{name!r} {cause}")
    raise InputError(
        f"Triton cannot batch these parts: {name!r}, which crosses a cut, {cause}. Split the model "
        f"again, with {option('cut_points')} at another place, or leave out {option('max_batch')}."
    )


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"Triton cannot batch this model: {cause}. Leave out {option('max_batch')}.")
