"""A model's folder, as an exporter or a hub delivers it: which file is the model, and the rest."""

import json
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..folder.manifest import NAME, is_parts_folder, real_path
from ..units import first_few

GENAI_CONFIG = "genai_config.json"

# Listing what is wanted keeps out weights in other formats, of which there are many.
_COMPANIONS = (
    *("*.json", "*.yaml", "*.yml", "*.jinja", "*.txt", "*.md", "license*", "notice*"),
    *("*.model", "*.tiktoken", "*.spm", "*.vocab", "*.bpe", "*.codes"),
    *("tokenization*.py", "configuration*.py"),
)
_MOST_LISTED = 12


@dataclass(frozen=True)
class ModelFolder:
    """A folder that holds one model."""

    model: Path
    companions: dict[str, Path]
    """The tokenizer and the configs, by file name."""
    genai_config: dict[str, Any] | None
    notes: tuple[str, ...]
    """Why a companion was left out."""


def open_model_folder(folder: Path) -> ModelFolder:
    if is_parts_folder(folder):
        raise InputError(
            f"{str(folder)!r} holds parts already. Give the whole model, or merge them first."
        )
    # A hub keeps the model in a subfolder, and its tokenizer there or above.
    home = folder if (folder / GENAI_CONFIG).exists() else _only_model(folder).parent
    places = [place for place in (*reversed(home.parents), home) if place.is_relative_to(folder)]
    files = {path.name: path for place in places for path in sorted(place.iterdir())}
    companions, notes = {}, []
    for name, path in filter(lambda entry: _is_a_companion(entry[1]), files.items()):
        if fault := "the parts have their own" if name.lower() == NAME else _fault(path, folder):
            notes.append(f"{name!r} is not copied to the parts: {fault}.")
        else:
            companions[name] = path
    config = _read_genai_config(companions[GENAI_CONFIG]) if GENAI_CONFIG in companions else None
    model = _named_model(home, config) if config else _only_model(folder)
    if fault := _fault(model, folder):
        raise InputError(f"{str(model)!r} is not read: {fault}. Give the model's own path.")
    return ModelFolder(model, companions, config, tuple(notes))


def model_name(folder: Path) -> str:
    """A hub's snapshot is named by a hash, in `models--OWNER--NAME/snapshots`."""
    folder = real_path(folder)
    is_a_snapshot = folder.parent.name == "snapshots"
    return folder.parent.parent.name.rpartition("--")[2] if is_a_snapshot else folder.name


def _is_a_companion(path: Path) -> bool:
    is_named_so = any(fnmatch(path.name.lower(), pattern) for pattern in _COMPANIONS)
    return is_named_so and not path.name.startswith(".") and not path.is_dir()


def _fault(path: Path, folder: Path) -> str | None:
    """In a hub's cache, a snapshot's files are links into `blobs`, in a folder above it."""
    root, target = real_path(folder), real_path(path)
    if not any(map(target.is_relative_to, [root, *(above / "blobs" for above in root.parents)])):
        return "it leads outside the folder"
    return None if target.is_file() else "there is no such file"


def _only_model(folder: Path) -> Path:
    """Subfolders count only if there is none at the top."""
    models = []
    for place, subfolders, names in os.walk(folder):
        models += [
            Path(place, name)
            for name in names
            if name.lower().endswith(".onnx") and not name.startswith(".")
        ]
        if models and Path(place) == folder:
            break
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and not is_parts_folder(Path(place, name))
        ]
    if not models:
        raise InputError(
            f"{str(folder)!r} is a folder with no .onnx file. Export the model to ONNX first."
        )
    if len(models) > 1:
        raise _several(folder, sorted(path.relative_to(folder).as_posix() for path in models))
    return models[0]


def _several(folder: Path, names: list[str]) -> InputError:
    listing = first_few([repr(name) for name in names], _MOST_LISTED)
    return InputError(
        f"{str(folder)!r} is a folder of several models: {listing}. Give one's path, which splits "
        "it without the tokenizer and configs, or a folder that has only that one."
    )


def _read_genai_config(path: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{str(path)!r} is not JSON: {error}. Mend or restore it.") from error
    match config:
        case {"model": {"decoder": {"pipeline": [_, *_]}}}:
            fault = "describes a pipeline already"
        case {"model": {"decoder": {"filename": str(name)}}} if name and "\0" not in name:
            return config
        case _:
            fault = "names no file in model.decoder.filename"
    raise InputError(f"{str(path)!r} {fault}. Give the path of an .onnx file.")


def _named_model(home: Path, config: dict[str, Any]) -> Path:
    sections = (section for section in config["model"].values() if isinstance(section, dict))
    names = sorted({str(section["filename"]) for section in sections if section.get("filename")})
    if len(names) > 1:  # such as an encoder, or a vision model: genai cannot chain those decoders
        raise _several(home, names)
    return home / names[0]
