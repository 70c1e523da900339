"""`load`: from a model to an open pipeline, with no part written."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import InputError, VerificationError
from ..folder.manifest import Manifest, PartEntry, Skeleton, part_names
from ..model.files.payloads import InMemory
from ..model.files.read import ModelSource, read_model
from ..model.files.write import EncodedModel, encode_mapped
from ..model.graph.value_type import ValueType
from ..ort.devices import Devices, DeviceSpec, listed_devices, parse_device
from ..ort.sessions import Stamps, stamps_of
from ..progress import note, phase, showing_progress
from ..report.summary import summarise
from ..run.placement import Threads
from ..split.parts.writer import build_parts, describe
from ..split.plan.candidate import Candidate
from ..split.plan.goal import CutPoints, make_goal, options_among
from ..split.plan.timing_loop import save_new_profile
from ..verify.checker import run_checks
from ..verify.claims import check_wiring
from ..verify.contents import check_contents
from ..verify.verdict import Verification
from .opening import OpenParts
from .pipeline import Pipeline
from .plan import plan_model, plan_split, workload_of
from .split import check_complete, until_borne_out


def load(
    model: ModelSource,
    devices: Devices | None = None,
    threads: Threads | None = None,
    *,
    n_parts: int | None = None,
    cut_points: CutPoints | None = None,
    verify: bool = False,
    micro_batch: int | None = None,
    session_options: Callable[[Any], object] | None = None,
    ray: str | None = None,
    max_batch: int | None = None,
    assume_independent: bool = False,
    progress: bool = False,
    **plan_options: Any,
) -> Pipeline:
    """Open a model over several devices, in place of an ``onnxruntime.InferenceSession``.

    Nothing is written: the parts read their weights from the model's own files, which must stay as
    they are. The parts' nodes, weights and wiring are always compared with the model's. The
    arguments that are not described here are those of `Pipeline`.

    Args:
        model: The path of an ``.onnx`` file or of a model's folder, or a ``ModelProto``.
        devices: Where to run, as for `Pipeline`. Each gets a part, and a CPU beside other devices
            takes only what they cannot hold. The default is the GPUs that have room, by their free
            memory, or the CPU if there is no GPU.
        threads: The threads of all stages, or of each.
        n_parts: The number of parts, if not one for each device.
        cut_points: Instead of `n_parts`, the names at which to cut.
        verify: Also compare the parts' outputs with the model's, in onnxruntime. That is always
            done with ``fix_dims``.
        progress: Show each phase on stderr.
        **plan_options: Any other option of `plan_split`, such as ``dims``, ``max_memory``,
            ``balance`` or ``unsupported``.

    Returns:
        The open pipeline. Its ``plan`` says where the model was cut.

    Raises:
        InputError: The model cannot be read or run in place, or an argument cannot be used.
        InfeasibleError: The model does not fit. The message says by how much.
        DeviceError: A device is not there.
        RunError: A part cannot be loaded, or the model's files have changed.
        VerificationError: The parts differ from the model.

    Example:
        >>> import numpy as np, onnxsplit
        >>> ids = np.array([[5, 17, 3]])
        >>> feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        >>> with onnxsplit.load(onnxsplit.demo_model(), ["cpu", "cpu"]) as pipe:
        ...     (logits,) = pipe.run(["logits"], feeds)
        >>> logits.shape, len(pipe.plan.parts)
        ((1, 3, 1000), 2)
    """
    arguments = inspect.signature(plan_split).bind(model, **plan_options)
    arguments.apply_defaults()
    options, named = options_among(arguments.arguments), _named(devices, ray)
    with showing_progress(progress):
        source = replace(read_model(model), folder=None)
        stamps = stamps_of(path.resolve() for path in source.files)
        check_complete(source)
        if source.context_files:
            raise InputError(
                f"{source.name!r} has compiled code in files of its own, which onnxruntime finds "
                "only beside a model's file. Split it into a parts folder, and open that."
            )
        if ray is None:
            goal = make_goal(source, n_parts, cut_points, options, machine=named)
        else:  # the cluster's free memory cannot be seen from here
            count = len(named) if n_parts is None and cut_points is None else n_parts
            goal = make_goal(source, count, cut_points, options)
        if named:
            on_cuda = any(_is_on_cuda(spec) for spec in named)
            options["estimate_for"] = options["estimate_for"] or ("cuda" if on_cuda else "cpu")
        workload = workload_of(source, options)
        original, chosen, _ = plan_model(source, goal, workload)
        folder = source.path.absolute().parent if source.path else Path()

        def verified(chosen: Candidate, types: Mapping[str, ValueType]) -> Manifest:
            manifest = _skeletons(chosen, types, stamps)
            verification, proofs = run_checks(folder, manifest, original, workload, goal)
            _insist_on(verification)
            return replace(manifest, proofs=proofs)

        if verify or goal.fix_dims:  # only a run confirms the shapes that were made constants
            chosen, _, manifest = until_borne_out(chosen, verified)
        else:
            manifest = _skeletons(chosen, _types_without_a_run(chosen), stamps)
            check_contents(folder, manifest, original)
            check_wiring(manifest)
        save_new_profile(chosen, workload)
        note(str(plan := summarise(chosen)))
        with phase("open the parts"):
            pipe = Pipeline(
                OpenParts(folder, manifest),
                chosen.goal.machine or named,
                threads,
                micro_batch=micro_batch,
                session_options=session_options,
                custom_ops=options["custom_ops"],
                ray=ray,
                max_batch=max_batch,
                assume_independent=assume_independent,
            )
    pipe.plan = plan
    return pipe


def _named(devices: Devices | None, ray: str | None) -> tuple[DeviceSpec, ...]:
    """Return the devices that the caller names, or none if they are ours to choose."""
    named = () if devices is None else tuple(listed_devices(devices))
    if not named and (devices is not None or ray is not None):
        raise InputError("no device is named. Give `devices`, such as ['cuda:0', 'cuda:1'].")
    return named


def _is_on_cuda(spec: DeviceSpec) -> bool:
    """Tell whether a device is a CUDA GPU, ignoring the `@resource` that it may end in on Ray."""
    name = spec[0] if isinstance(spec, tuple) and spec else spec
    return parse_device(str(name).partition("@")[0]).memory == "cuda"


def _types_without_a_run(chosen: Candidate) -> Mapping[str, ValueType]:
    """Return the types to declare. They have no shapes if any was taken on the file's word."""
    types = chosen.analysis.types
    if chosen.analysis.inferred.taken_on_trust:
        return {name: typed.element_only() for name, typed in types.items()}
    return types


def _skeletons(chosen: Candidate, types: Mapping[str, ValueType], stamps: Stamps) -> Manifest:
    """Build the parts in memory, and return a manifest that holds them."""
    with phase("build parts"):
        parts = build_parts(chosen.partition, types)
        models = [replace(encode_mapped(part.model), stamps=stamps) for part in parts]
        files = zip(part_names(len(parts)), models, strict=True)
        encoded = [EncodedModel({name: InMemory(model.encoded)}) for name, model in files]
        manifest = describe(chosen.partition, parts, encoded, chosen.rewrites, chosen.is_lean)
    skeletons: list[PartEntry] = [
        Skeleton(**vars(entry), model=model)
        for entry, model in zip(manifest.parts, models, strict=True)
    ]
    return replace(manifest, parts=skeletons)


def _insist_on(verification: Verification) -> None:
    if verification.failed:
        raise VerificationError(f"the parts differ from the model.\n{verification}")
    if not verification:
        warnings.warn(str(verification), stacklevel=5)
