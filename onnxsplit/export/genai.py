"""onnxruntime-genai: the config with which it runs a parts folder as a `decoder-pipeline`."""

import copy
import json
from pathlib import PurePosixPath
from typing import Any

from ..arguments import option
from ..cuts.partition import Partition
from ..errors import InputError
from ..folder.manifest import Manifest
from ..model.folder import GENAI_CONFIG
from ..plan.goal import Goal

Config = dict[str, Any]

_LONG_CONTEXT_FROM = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
_INSTEAD = f"give the .onnx file itself, to split it without {GENAI_CONFIG}."


def check_goal(config: Config, goal: Goal) -> None:
    """Refuse what genai cannot run, before any planning."""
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
    if _type_of(config) == "gpt2":
        raise InputError(
            "onnxruntime-genai cannot run a 'gpt2' model in parts: a pipeline takes no cache that "
            f"holds keys and values in one tensor. Instead, {_INSTEAD}"
        )


def check_cuts(partition: Partition) -> None:
    """genai keeps the caches' outputs to itself, and offers them to no later part."""
    presents = {cache.output for cache in partition.schedule.analysis.roles.carried}
    for index, contents in enumerate(partition.contents):
        if crossing := [name for name in contents.boundary if name in presents]:
            raise InputError(
                f"onnxruntime-genai cannot hand the cache {min(crossing)!r} across cut "
                f"{index}|{index + 1}. Cut elsewhere with {option('cut_points')}, or {_INSTEAD}"
            )


def caveats(config: Config) -> list[str]:
    if not (length := _LONG_CONTEXT_FROM.get(_type_of(config))):
        return []
    return [
        f"After {length:,} tokens, onnxruntime-genai computes this model's caches again for its "
        "long-context positions. It does not for parts, so a sequence that grows past that differs."
    ]


def pipeline_config(config: Config, manifest: Manifest) -> bytes:
    changed = copy.deepcopy(config)
    stages = {
        PurePosixPath(part.files[0]).stem: {
            "filename": part.files[0],
            "inputs": [port.name for port in part.inputs],
            "outputs": [port.name for port in part.outputs],
        }
        for part in manifest.parts
    }
    changed["model"]["type"] = "decoder-pipeline"
    changed["model"]["decoder"]["pipeline"] = [stages]
    del changed["model"]["decoder"]["filename"]
    return (json.dumps(changed, indent=4, ensure_ascii=False) + "\n").encode()


def _type_of(config: Config) -> str:
    return str(config["model"].get("type"))
