"""Finding a model's companions: the tokenizer, config and licence files that its parts take.

A parts folder is made to be shipped, and a model's folder may be someone's whole project. So a file
is taken only by its exact name, or because a config of the model names it.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..errors import InputError
from ..folder.hub import blob_stores
from ..folder.manifest import open_folder, real_path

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
