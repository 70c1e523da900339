"""Exporting a Triton model repository: a model for each part, and an ensemble that chains them."""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NoReturn

from google.protobuf.text_encoding import CEscape

from ..arguments import option
from ..errors import InfeasibleError, InputError, RunError
from ..folder.manifest import Manifest, PartEntry, part_names, part_source
from ..inputs.proofs import NOT_FIRST, Proof, odd_axes
from ..model.graph.flow import Flow
from ..ort.devices import CPU
from ..ort.sessions import EFFICIENT_ATTENTION, PREPACKED_MATMUL, Settings
from ..ort.stage import Stage
from ..ort.values import Port, element_of
from ..run.chain import Chain
from ..run.micro_batches import try_rows
from ..run.placement import open_all
from ..run.proving import NoTrial
from ..split.parts.merging import graph_of_parts, roles_from_parts
from ..split.probe.samples import shapes_of
from ..split.probe.workload import Workload
from ..verify.runs import exact_settings
from .copy import Export

ENSEMBLE, _CONFIG = "ensemble", "config.pbtxt"
_DATA_TYPES = {
    "float16": "FP16",
    "bfloat16": "BF16",
    "float": "FP32",
    "double": "FP64",
    "bool": "BOOL",
    "string": "STRING",
    **{f"{u}int{bits}": f"{u.upper()}INT{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_ANY_SIZE = -1
_KEEP_THE_ARENA_SMALL = [
    'parameters { key: "session.use_device_allocator_for_initializers" '
    'value { string_value: "1" } }',
    'parameters { key: "enable_mem_pattern" value { string_value: "0" } }',
]
"""The config lines that keep weights and memory patterns out of an arena that grows by doubling."""
_NO_EFFICIENT_ATTENTION = (
    'execution_accelerators { gpu_execution_accelerator { name: "cuda" '
    'parameters { key: "sdpa_kernel" value: "25" } } }'  # flash 1, cuDNN 8 and unfused 16
)
_BASIC_OPTIMISATIONS = "graph { level: -1 }"  # a prepacked MatMulNBits takes no fused bias


def export_to_triton(export: Export, gpus: Sequence[int | None], max_batch: int) -> list[Path]:
    """Write the repository, and return its models' folders.

    `gpus` has each part's GPU, or None for the CPU. As in Triton's configs, a `max_batch` of 0
    turns batching off.
    """
    manifest = export.manifest
    names = [PurePosixPath(name).stem for name in part_names(len(gpus))]
    parts, configs, steps, ports = [], {}, [], []
    made: dict[str, Port] = {}
    placed = (
        (part, gpu) for part, gpu in zip(manifest.parts, gpus, strict=True) if gpu is not None
    )
    first_wide = next(
        (gpu for part, gpu in placed if EFFICIENT_ATTENTION in part.cuda_kernels), None
    )
    for name, part, gpu in zip(names, manifest.parts, gpus, strict=True):
        inputs, outputs = _ports(export.folder, manifest, name, part, max_batch)
        made |= {port.name: port for port in outputs}
        ports += inputs + outputs
        config = _stage_config(name, inputs, outputs, gpu, max_batch)
        configs[f"{name}/{_CONFIG}"] = config + _kernel_settings(name, part, gpu, first_wide)
        steps += _step(name, inputs, outputs)
        device = None if gpu is None else f"cuda:{gpu}"
        parts.append(replace(part, files=_files(name, part), device=device))
    if max_batch:
        check_batching(export.folder, manifest, ports)
    configs[f"{ENSEMBLE}/{_CONFIG}"] = _ensemble_config(manifest, made, steps, max_batch)
    configs[f"{ENSEMBLE}/1/README"] = [
        "Triton needs this folder, and Git or S3 would drop it empty."
    ]
    files = {name: "\n".join([*lines, ""]).encode() for name, lines in configs.items()}
    export.write(parts, files, editable=list(files))
    return [export.output / name for name in (*names, ENSEMBLE)]


def _files(name: str, part: PartEntry) -> list[str]:
    """Return the paths of a part's files. With external data, `model.onnx` is a folder of them."""
    home = f"{name}/1/model.onnx" if part.beside else f"{name}/1"
    return [f"{home}/{file}" for file in ("model.onnx", *part.beside)]


def _ports(
    folder: Path, manifest: Manifest, name: str, part: PartEntry, max_batch: int
) -> tuple[list[Port], list[Port]]:
    """Return the inputs and outputs that a part's config lists.

    Raise InputError if Triton cannot carry or run them. A tensor of an ensemble is written once,
    and any later model may read it, so none is relayed.
    """
    inputs = _offered(part.inputs, manifest, max_batch)
    fed = {port.name for port in inputs}
    outputs = _as_loaded(folder, part)
    for port in (*inputs, *outputs):
        _check(port, manifest)
    outputs = [port for port in outputs if port.name not in fed]
    if not (reads := any(not port.optional for port in inputs)) or not outputs:
        raise InputError(
            f"Triton cannot schedule {name}, which {'makes' if reads else 'reads'} no tensor. "
            f"Split the model into fewer parts, or choose the cuts with {option('cut_points')}."
        )
    return inputs, outputs


def _offered(inputs: Iterable[Port], manifest: Manifest, max_batch: int) -> list[Port]:
    """Return the inputs that a config lists.

    A weight that a feed may override is listed as optional, unless Triton cannot have it as an
    input.
    """
    emitted = {port.name for part in manifest.parts for port in part.outputs}
    return [
        port
        for port in inputs
        if not (port.is_a_weight and (max_batch or port.name in emitted or _fault(port)))
    ]


def _as_loaded(folder: Path, part: PartEntry) -> list[Port]:
    """Return a part's outputs as a session reports them, or as declared if it cannot be loaded.

    Triton's backend checks a config against its session, which may know more than the file.
    """
    declared = {port.name: port for port in part.outputs}
    try:
        stage = Stage(
            folder / part.files[0], part.files[0], CPU, Settings(prepack=False, in_file_order=True)
        )
    except RunError:  # it needs a GPU's kernels, or a library of operators
        return list(declared.values())
    # A session gives [] both for a scalar and for an unknown rank.
    loaded = {port.name: port for port in stage.outputs if port.shape}
    return [loaded.get(name, port) for name, port in declared.items()]


def _fault(port: Port) -> str | None:
    """Return why Triton cannot carry a port, or None if it can."""
    if element_of(port.type) not in _DATA_TYPES:
        return f"it is a {port.type}"
    if port.shape is None:
        return "its rank is unknown"
    return "one of its sizes is fixed at 0" if 0 in port.shape else None


def _check(port: Port, manifest: Manifest) -> None:
    """Raise InputError if Triton cannot carry a port."""
    if not (fault := _fault(port)):
        return
    if any(port.name == own.name for own in (*manifest.inputs, *manifest.outputs)):
        raise InputError(
            f"Triton cannot carry {port.name!r}, an input or output of the model: {fault}. "
            "Export the model with a plain tensor there, and declare its rank."
        )
    raise InputError(
        f"Triton cannot carry {port.name!r} across a cut: {fault}. Split the model again, with "
        f"{option('cut_points')} at another place."
    )


def _stage_config(
    name: str, inputs: list[Port], outputs: list[Port], gpu: int | None, max_batch: int
) -> list[str]:
    place = "kind: KIND_CPU" if gpu is None else f"kind: KIND_GPU gpus: [{gpu}]"
    return [
        f'name: "{name}"',
        'backend: "onnxruntime"',
        *_interface(inputs, outputs, max_batch),
        f"instance_group {{ count: 1 {place} }}",
        *([] if gpu is None else _KEEP_THE_ARENA_SMALL),
        *(["dynamic_batching { }"] if max_batch else []),
    ]


def _kernel_settings(
    name: str, part: PartEntry, gpu: int | None, first_wide: int | None
) -> list[str]:
    """Return the lines that keep a part from the CUDA kernels that would fail on it.

    Triton is one process, in which only the GPU `first_wide` can have memory-efficient attention on
    wide heads. XQA needs a cache that is extended in place, which Triton never binds.
    """
    fields = []
    if PREPACKED_MATMUL in part.cuda_kernels:
        if gpu is None:
            raise InputError(f"{name} has weights that only CUDA can read. Pass {option('gpus')}.")
        fields.append(_BASIC_OPTIMISATIONS)
    if EFFICIENT_ATTENTION in part.cuda_kernels and gpu not in (None, first_wide):
        fields.append(_NO_EFFICIENT_ATTENTION)
    return _block("optimization", fields) if fields else []


def _ensemble_config(
    manifest: Manifest, made: dict[str, Port], steps: list[str], max_batch: int
) -> list[str]:
    inputs = {port.name: port for port in _offered(manifest.inputs, manifest, max_batch)}
    outputs = {port.name: (inputs | made)[port.name] for port in manifest.outputs}
    return [
        f'name: "{ENSEMBLE}"',
        'platform: "ensemble"',
        *_interface(inputs.values(), outputs.values(), max_batch, reshapes=False),
        *_block("ensemble_scheduling", steps),
    ]


def _interface(
    inputs: Iterable[Port], outputs: Iterable[Port], max_batch: int, reshapes: bool = True
) -> list[str]:
    return [
        f"max_batch_size: {max_batch}",
        *(f"input {{ {_tensor(port, max_batch, reshapes)} }}" for port in inputs),
        *(f"output {{ {_tensor(port, max_batch, reshapes)} }}" for port in outputs),
    ]


def _tensor(port: Port, max_batch: int, reshapes: bool) -> str:
    """Return the fields that describe a port in a config.

    With batching, `dims` leaves out the first axis. Triton has no scalars, so a scalar, or a row
    that is one, gets the dims [1].
    """
    shape = (port.shape or [])[1 if max_batch else 0 :]
    dims = [dim if isinstance(dim, int) else _ANY_SIZE for dim in shape or [1]]
    data_type = _DATA_TYPES[element_of(port.type) or ""]
    reshape = " reshape { shape: [] }" if max_batch and reshapes and not shape else ""
    optional = " optional: true" if port.optional else ""
    return f"name: {_quoted(port.name)} data_type: TYPE_{data_type} dims: {dims}{reshape}{optional}"


def _step(name: str, inputs: list[Port], outputs: list[Port]) -> list[str]:
    """Return the lines that put a part's model in the ensemble's `ensemble_scheduling`."""
    maps = [
        f"{field} {{ key: {_quoted(port.name)} value: {_quoted(port.name)} }}"
        for field, ports in (("input_map", inputs), ("output_map", outputs))
        for port in ports
    ]
    return _block("step", [f'model_name: "{name}"', "model_version: -1", *maps])


def _block(field: str, lines: list[str]) -> list[str]:
    return [f"{field} {{", *(f"  {line}" for line in lines), "}"]


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'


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
