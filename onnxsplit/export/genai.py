"""Making the config with which onnxruntime-genai runs a parts folder as a `decoder-pipeline`."""

import copy
import json
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from onnx import parser

from ..arguments import option
from ..errors import InputError
from ..folder.manifest import Manifest
from ..model.files.companions import GENAI_CONFIG, POSITIONS_STAGE, GenaiConfig, ModelFolder
from ..ort.values import Port, element_of
from ..split.cuts.ordering import Partition
from ..split.plan.goal import Goal

_LONG_CONTEXT_FROM = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
_RUNS_PIPELINES = {"cpu", "cuda", "qnn"}
_PLAIN_POSITIONS = "position_ids_of_the_text"
_INSTEAD = f"give the .onnx file itself, to split it without {GENAI_CONFIG}."


def checked(folder: ModelFolder | None, check: Callable[[GenaiConfig], None]) -> ModelFolder | None:
    """Return `folder` once `check` has accepted its genai config, if it has one.

    A caller who named only a file did not ask for genai. For such a caller a refused config is no
    error, and the folder is returned without it.
    """
    try:
        if folder and folder.genai_config:
            check(folder.genai_config)
    except InputError as refusal:
        if not (folder and folder.is_implied):
            raise
        return folder.without(GENAI_CONFIG, str(refusal).partition(". ")[0])
    return folder


def check_goal(goal: Goal, inputs: Sequence[Port], config: GenaiConfig) -> None:
    """Raise InputError if genai could not run the parts of this goal and model, before planning."""
    if goal.relay:
        raise InputError(
            f"onnxruntime-genai cannot run parts made with {option('relay', True)}: it binds "
            f"tensors by name, so no part may emit what it reads. Leave that out, or {_INSTEAD}"
        )
    if goal.fix_dims:
        raise InputError(
            f"onnxruntime-genai cannot run parts made with {option('fix_dims', True)}: its steps "
            f"differ in length. Leave that out, or {_INSTEAD}"
        )
    if "adapter_filename" in config["model"]["decoder"] or any(p.is_a_weight for p in inputs):
        raise InputError(
            "onnxruntime-genai ignores LoRA adapters in a model of parts, and only onnxsplit's "
            f"Pipeline applies them. To use that, {_INSTEAD}"
        )
    if _type_of(config) == "gpt2":
        raise InputError(
            "onnxruntime-genai cannot run a 'gpt2' model in parts: a pipeline takes no cache that "
            f"holds keys and values in one tensor. Instead, {_INSTEAD}"
        )


def check_cuts(partition: Partition) -> None:
    """Raise InputError if a cache crosses a cut: genai offers caches' outputs to no later part."""
    presents = partition.ordering.analysis.roles.presents
    for index, contents in enumerate(partition.contents):
        if crossing := [name for name in contents.boundary if name in presents]:
            raise InputError(
                f"onnxruntime-genai cannot hand the cache {min(crossing)!r} across cut "
                f"{index}|{index + 1}. Cut elsewhere with {option('cut_points')}, or {_INSTEAD}"
            )


def caveats(config: GenaiConfig, inputs: Sequence[Port]) -> list[str]:
    """Return notes for the user on what genai does for the whole model, and not for its parts."""
    notes, providers = [], _providers(config)
    if length := _short_context(config):
        notes.append(
            f"{GENAI_CONFIG} caps the context at {length:,} tokens. Beyond that, onnxruntime-genai "
            "computes this model's caches again for its long-context positions, but not its parts'."
        )
    if others := [name for name in providers if name.lower() not in _RUNS_PIPELINES]:
        notes.append(
            f"onnxruntime-genai runs parts only on the CPU, CUDA and QNN, and {GENAI_CONFIG} names "
            f"{others[0]!r}. Run them with onnxsplit's Pipeline."
        )
    if port := _positions_on_three_axes(config["model"]["decoder"], inputs):
        notes.append(
            f"onnxruntime-genai gives parts one position for each token, so {POSITIONS_STAGE} "
            f"repeats it on each axis of {port.name!r}. That is right for text, and not for images."
        )
    if _has_windowed_caches(config) and "cuda" in map(str.lower, providers):
        notes.append(
            "onnxruntime-genai cannot run parts with windowed caches on CUDA. Build the model with "
            "`--extra_options windowed_kv_cache=false`, or run them with onnxsplit's Pipeline."
        )
    return notes


def pipeline_files(config: GenaiConfig, manifest: Manifest) -> dict[str, bytes]:
    """Return the files that genai needs, by name: the config, and any model before the parts."""
    changed, files = copy.deepcopy(config), {}
    decoder = changed["model"]["decoder"]
    stages = [
        (part.files[0], [port.name for port in part.inputs], [port.name for port in part.outputs])
        for part in manifest.parts
    ]
    if port := _positions_on_three_axes(decoder, manifest.inputs):
        files[POSITIONS_STAGE] = _positions_model(port)
        stages.insert(0, (POSITIONS_STAGE, [_PLAIN_POSITIONS], [port.name]))
        decoder.setdefault("inputs", {})["position_ids"] = _PLAIN_POSITIONS
    if _has_windowed_caches(config):  # a pipeline would run each prompt a window at a time
        del decoder["sliding_window"]
    if length := _short_context(config):
        changed["model"]["context_length"] = length
        for key in {"max_length", "min_length"} & {*changed.get("search", ())}:
            changed["search"][key] = min(changed["search"][key], length)
    changed["model"]["type"] = "decoder-pipeline"
    decoder["pipeline"] = [
        {
            PurePosixPath(name).stem: {"filename": name, "inputs": inputs, "outputs": outputs}
            for name, inputs, outputs in stages
        }
    ]
    del decoder["filename"]
    text = json.dumps(changed, indent=4, ensure_ascii=False) + "\n"
    return files | {GENAI_CONFIG: text.encode()}


def _short_context(config: GenaiConfig) -> int | None:
    """Return the length past which genai would treat the model anew, if its context is longer."""
    length, allowed = (
        _LONG_CONTEXT_FROM.get(_type_of(config)),
        config["model"].get("context_length"),
    )
    return None if isinstance(allowed, int) and allowed <= (length or 0) else length


def _positions_on_three_axes(decoder: GenaiConfig, inputs: Sequence[Port]) -> Port | None:
    """Return the input of the positions if it has three axes, or else None."""
    match decoder.get("inputs", {}):
        case {"position_ids": name}:
            pass
        case dict():
            name = "position_ids"
        case _:
            return None
    return next((p for p in inputs if p.name == name and len(p.shape or ()) == 3), None)


def _positions_model(port: Port) -> bytes:
    """Return an encoded model that repeats each token's position along the first axis of `port`.

    genai gives a pipeline one position for each token. For text, all of a token's positions are
    equal.
    """
    element, first = element_of(port.type), (port.shape or [None])[0]
    count = first if isinstance(first, int) else 3
    model = parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        positions ({element}[batch, tokens] {_PLAIN_POSITIONS})
            => ({element}[{count}, batch, tokens] y)
        <int64[3] shape = {{{count}, 1, 1}}> {{ y = Expand({_PLAIN_POSITIONS}, shape) }}"""
    )
    model.graph.node[0].output[0] = model.graph.output[0].name = port.name
    return model.SerializeToString()


def _has_windowed_caches(config: GenaiConfig) -> bool:
    """Tell whether the config's `sliding_window` describes windowed caches.

    The same key also describes a static model, whose inputs genai slides over the prompt.
    """
    match config["model"]["decoder"]:
        case {"sliding_window": {"slide_inputs": False}}:
            return True
    return False


def _providers(config: GenaiConfig) -> list[str]:
    match config["model"]["decoder"]:
        case {"session_options": {"provider_options": list(entries)}}:
            return [name for entry in entries if isinstance(entry, dict) for name in entry]
    return []


def _type_of(config: GenaiConfig) -> str:
    return str(config["model"].get("type"))
