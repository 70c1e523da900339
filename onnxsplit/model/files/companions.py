"""Finding a model in its folder, with the tokenizer, configs and licences that its parts take.

A parts folder is made to be shipped, and a model's folder may be someone's whole project. So a file
is taken only by its exact name, or because a config of the model names it.

A *repository* is a folder that its configs or tokenizer show to be a model's. It may hold several
variants of the model, in subfolders.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ...errors import InputError
from ...folder.manifest import is_parts_folder, open_folder
from ...folder.paths import blob_stores, real_path, snapshot_of
from ...units import first_few

_VOCABULARIES = {
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"),
    *("sentencepiece.bpe.model", "sentencepiece.model", "spiece.model", "spm.model"),
    *("source.spm", "target.spm", "qwen.tiktoken", "tiktoken.model"),
}
_OF_A_TOKENIZER = {
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("bpe.codes", "target_vocab.json", "normalizer.json"),
}
_FILES = {
    *_OF_A_TOKENIZER,
    *("config.json", "generation_config.json", "genai_config.json", "quantize_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *(
        "audio_processor_config.json",
        "ort_config.json",
        "chat_template.jinja",
        "chat_template.json",
    ),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *(name + suffix for name in ("license", "licence", "notice") for suffix in ("", ".md", ".txt")),
}
_SUBFOLDERS = {"tokenizer", "feature_extractor"}
_SETTINGS_OF_A_MODEL = {
    *("model_type", "architectures", "pretrained_cfg", "_class_name", "transformers_version"),
    *("hidden_size", "vocab_size", "id2label"),
}

GENAI_CONFIG, POSITIONS_STAGE = "genai_config.json", "positions.onnx"
GenaiConfig = dict[str, Any]

_MARK_A_REPOSITORY = {
    *(GENAI_CONFIG, "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"),
    *("generation_config.json", "modules.json", "vocab.txt", "vocab.json", "tokenizer.model"),
}
_MOST_LISTED = 12


class Companions(NamedTuple):
    """What is taken from a model's folder and what is not, by the paths beside the parts."""

    taken: dict[str, Path]
    refused: dict[str, str]
    """The files that belong to the model and cannot be taken, each with the reason."""
    others: dict[str, Path]
    """The files and subfolders that are not known to belong to it."""


def find_companions(root: Path, model: Path) -> Companions:
    """Sort the files in a model's folder, and in those above it up to `root`.

    Of two files with one name, the one nearer to the model wins. A folder with a vocabulary of its
    own, unless it is named `onnx`, takes no tokenizer files from above.
    """
    places = [place for place in reversed(model.parents) if place.is_relative_to(root)]
    known: dict[str, Path] = {}
    others: dict[str, Path] = {}
    for place in places:
        wanted = {f"{model.name}.json".lower()} if place == model.parent else set()
        nearer, unknown = _sorted_files(place, root, wanted, places)
        if place.name.lower() != "onnx" and _VOCABULARIES & set(map(str.lower, nearer)):
            known = {name: path for name, path in known.items() if name not in _OF_A_TOKENIZER}
        known |= nearer
        others |= unknown
    refused = {name: why for name, path in known.items() if (why := _why_refused(path, root))}
    taken = {name: path for name, path in known.items() if name not in refused}
    return Companions(taken, refused, others)


def own_files(place: Path) -> list[Path]:
    """List a folder's files and subfolders, except hidden ones and those that onnxsplit wrote."""
    written: set[Path] = set()
    with suppress(InputError, OSError):
        written = {place / name for name in open_folder(place)[1].files}
    written |= {above for path in written for above in path.parents}
    return [
        path
        for path in sorted(place.glob("[!.]*"))
        if path not in written or not written.issuperset(path.rglob("*"))
    ]


def why_not_within(path: Path, folder: Path) -> str | None:
    """Say why a path is not a file within a folder once links are followed, or return None.

    In a Hugging Face cache, a link may also lead to a blob.
    """
    allowed, target = [real_path(folder), *blob_stores(real_path(path.parent))], real_path(path)
    if not any(map(target.is_relative_to, allowed)):
        return "it leads outside the folder"
    return None if target.is_file() else "there is no such file"


def describes_a_model(config: Path) -> bool:
    """Tell whether a `config.json`, which any project may have, has a model's settings."""
    settings = _json_of(config)
    return isinstance(settings, dict) and not _SETTINGS_OF_A_MODEL.isdisjoint(settings)


def _has_other_settings(config: Path) -> bool:
    """Tell whether a `config.json` has any settings, even malformed ones, but not a model's."""
    with suppress(OSError):
        return bool(re.search(b"[:=]", config.read_bytes())) and not describes_a_model(config)
    return False


def _sorted_files(
    place: Path, root: Path, wanted: set[str], places: Sequence[Path]
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the companions in a folder and its known subfolders, and then its other files."""
    # A zip from Windows may unpack to names with backslashes.
    paths = {path.name.replace("\\", "/"): path for path in own_files(place) if path not in places}
    configs = {name: path for name, path in paths.items() if not why_not_within(path, root)}
    wanted = {*wanted, *_FILES, *map(str.lower, _named_by(configs))}
    modules = {"1_pooling", *map(str.lower, _modules_in(configs))}
    for name in [n for n in paths if n.lower() in _SUBFOLDERS | modules and paths[n].is_dir()]:
        paths |= {f"{name}/{path.name}": path for path in own_files(paths.pop(name))}

    def belongs(name: str) -> bool:
        subfolder, _, base = name.lower().rpartition("/")
        if base == "config.json" and subfolder not in modules:
            return not subfolder and not (name in configs and _has_other_settings(paths[name]))
        return (
            subfolder in _SUBFOLDERS | modules and base in _FILES if subfolder else base in wanted
        )

    known = {name: path for name, path in paths.items() if belongs(name) and not path.is_dir()}
    others = {name + "/" * path.is_dir(): path for name, path in paths.items() if name not in known}
    return known, others


def _named_by(configs: dict[str, Path]) -> Iterator[str]:
    """Yield the files that transformers' configs name: vocabularies, and modules of their code."""
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        settings = _json_of(configs[name]) if name in configs else None
        for key, value in settings.items() if isinstance(settings, dict) else ():
            if key in ("vocab_file", "merges_file", "tokenizer_file") and isinstance(value, str):
                yield PurePosixPath(value).name
            elif key == "auto_map" and isinstance(value, dict):
                listed = (each if isinstance(each, list) else [each] for each in value.values())
                classes = (each for some in listed for each in some if isinstance(each, str))
                yield from (f"{each.partition('.')[0]}.py" for each in classes)


def _modules_in(configs: dict[str, Path]) -> Iterator[str]:
    """Yield the subfolders that sentence-transformers' `modules.json` names."""
    modules = _json_of(configs["modules.json"]) if "modules.json" in configs else None
    for module in modules if isinstance(modules, list) else ():
        match module:
            case {"path": str(path)} if path.replace("_", "").isalnum():
                yield path


def _json_of(path: Path) -> Any:
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(path.read_bytes())
    return None


def _why_refused(path: Path, root: Path) -> str | None:
    return why_not_within(path, root) or (None if os.access(path, os.R_OK) else "it cannot be read")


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
