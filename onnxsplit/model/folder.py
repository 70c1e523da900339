"""Finding the model and its companions in a folder, as an exporter or a hub delivers it.

A *repository* is a folder that its configs or tokenizer show to be a model's. It may hold several
variants of the model, in subfolders.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..folder.hub import snapshot_of
from ..folder.manifest import is_parts_folder, real_path
from ..units import first_few
from .companions import Companions, describes_a_model, find_companions, own_files, why_not_within

GENAI_CONFIG, POSITIONS_STAGE = "genai_config.json", "positions.onnx"
GenaiConfig = dict[str, Any]

_MARK_A_REPOSITORY = {
    *(GENAI_CONFIG, "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"),
    *("generation_config.json", "modules.json", "vocab.txt", "vocab.json", "tokenizer.model"),
}
_MOST_LISTED = 12


@dataclass(frozen=True)
class ModelFolder:
    """A model's file, and the files in its folder that belong with it."""

    model: Path
    companions: Companions
    genai_config: GenaiConfig | None = None
    is_implied: bool = False
    """Whether the caller named only the file. A troublesome companion is then just left out."""

    def without(self, name: str, cause: str | None) -> "ModelFolder":
        """Return a copy that lacks one companion, with a note of the `cause` if there is one."""
        taken, refused, others = self.companions
        kept = {each: path for each, path in taken.items() if each != name}
        companions = Companions(kept, refused | ({name: cause} if cause else {}), others)
        config = None if name == GENAI_CONFIG else self.genai_config
        return replace(self, companions=companions, genai_config=config)

    @property
    def notes(self) -> list[str]:
        refused = self.companions.refused.items()
        return [f"{name!r} is not copied to the parts: {why}." for name, why in refused]

    def left_behind(self, own: Collection[Path]) -> list[str]:
        """Name the other files, but for the model's `own`. Small ones, like configs, come first."""
        real, others = set(map(real_path, own)), self.companions.others
        names = (name for name, path in others.items() if real_path(path) not in real)
        return sorted(names, key=lambda n: others[n].stat().st_size if others[n].is_file() else 0)


def open_model_folder(folder: Path) -> ModelFolder:
    """Find a folder's model and companions. Raise InputError unless it has just one model.

    If there is a genai_config.json, the model is the file that it names.
    """
    files = own_files(folder)
    if is_parts_folder(folder) and not _models_in(folder):
        raise InputError(
            f"{str(folder)!r} holds parts already. Give the whole model, or merge them first."
        )
    # A hub keeps the model in a subfolder, and its tokenizer there or above.
    model = None if folder / GENAI_CONFIG in files else _only_model(folder)
    home = model.parent if model else folder
    path = find_companions(folder, model or folder / GENAI_CONFIG).taken.get(GENAI_CONFIG)
    config = _read_genai_config(path) if path else None
    model = _named_model(home, config) if config else model or _only_model(folder)
    if fault := why_not_within(model, folder):
        raise InputError(f"{str(model)!r} is not read: {fault}. Give the model's own path.")
    return ModelFolder(model, find_companions(folder, home / model.name), config)


def folder_around(model: Path) -> ModelFolder:
    """Return a model's file with the companions of its repository.

    In no repository, it has only the `X.onnx.json` that belongs to an `X.onnx`.
    """
    home = real_path(model.parent)
    is_a_component = (home.parent / "model_index.json").is_file()  # of a diffusers pipeline
    root = home if is_a_component else snapshot_of(home) or _repository_of(home)
    if not root:
        own = home / f"{model.name}.json"
        taken = {} if why_not_within(own, home) else {own.name: own}
        return ModelFolder(model, Companions(taken, {}, {}), is_implied=True)
    folder = ModelFolder(model, find_companions(root, home / model.name), is_implied=True)
    if not (path := folder.companions.taken.get(GENAI_CONFIG)):
        return folder
    with suppress(InputError):
        config = _read_genai_config(path)
        if _named_model(path.parent, config) == home / model.name:
            return replace(folder, genai_config=config)
    return folder.without(GENAI_CONFIG, f"it does not describe {model.name!r} as its one model")


def model_name(folder: Path) -> str:
    """Return the name of a model's folder or, for a hub's snapshot, that of its repository.

    A snapshot itself is named by a hash, in `models--OWNER--NAME/snapshots`.
    """
    folder = real_path(folder)
    is_a_snapshot = folder.parent.name == "snapshots"
    return folder.parent.parent.name.rpartition("--")[2] if is_a_snapshot else folder.name


def _repository_of(home: Path) -> Path | None:
    """Return the repository that a folder is or lies in, if there is one.

    Variants lie a level or two below the configs. Exporters also copy the configs into `onnx`, so a
    folder of that name gives way to its parent.
    """
    nearest = next(filter(_is_a_repository, [home, *home.parents][:3]), None)
    is_inner = nearest and nearest.name.lower() == "onnx" and _is_a_repository(nearest.parent)
    return nearest.parent if nearest and is_inner else nearest


def _is_a_repository(place: Path) -> bool:
    """Tell whether a folder's files show that it is a model's."""
    names = {path.name for path in own_files(place)}
    has_a_config = "config.json" in names and describes_a_model(place / "config.json")
    return has_a_config or bool(names & _MARK_A_REPOSITORY)


def _models_in(folder: Path) -> list[Path]:
    """Return the .onnx files at the top of a folder or, if there are none, in its subfolders.

    Files in a parts folder count only if there are no others.
    """
    models: list[Path] = []
    places = [folder]
    while places:
        files = own_files(place := places.pop())
        models += (p for p in files if p.name.lower().endswith(".onnx") and not p.is_dir())
        if not (models and place == folder):
            places += (path for path in files if path.is_dir() and not path.is_symlink())
    return [path for path in models if not is_parts_folder(path.parent)] or models


def _only_model(folder: Path) -> Path:
    models = _models_in(folder)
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
        f"{str(folder)!r} is a folder of several models: {listing}. Give the path of one, "
        "which takes the tokenizer and configs along."
    )


def _read_genai_config(path: Path) -> GenaiConfig:
    """Read a genai_config.json. Raise InputError unless it names a single file as the decoder."""
    try:
        config: GenaiConfig = json.loads(path.read_bytes())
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


def _named_model(home: Path, config: GenaiConfig) -> Path:
    """Return the model that a genai config names. Raise InputError if it names several."""
    sections = (section for section in config["model"].values() if isinstance(section, dict))
    names = sorted({str(section["filename"]) for section in sections if section.get("filename")})
    if len(names) > 1:  # such as an encoder, or a vision model: genai cannot chain those decoders
        raise _several(home, names)
    return home / names[0]
