"""Finding a model's companions: the tokenizer, config and licence files that its parts take."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from ..errors import InputError
from ..folder.manifest import NAME, open_folder, real_path
from ..units import first_few, format_size

# Listing what is wanted keeps out weights in other formats, of which there are many.
_OF_A_TOKENIZER = ("*.model", "*.tiktoken", "*.spm", "*.vocab", "*.bpe", "*.codes")
_COMPANIONS = (
    *("*.json", "*.yaml", "*.yml", "*.jinja", "*.txt", "*.md", "license*", "notice*"),
    *("tokenization*.py", "configuration*.py", *_OF_A_TOKENIZER),
)
_OF_WORDS = (
    *_OF_A_TOKENIZER,
    "tokenizer*",
    "vocab*",
    "merges*",
    "*_tokens*",
    "tokens.*",
    "tekken*",
)
"""The files that belong with one vocabulary."""
_VOCABULARIES = ("tokenizer.json", "vocab.*", *_OF_A_TOKENIZER)
_WELL_KNOWN = (
    *("config.*", "*_config.json", "config_sentence*", "modules.json", "normalizer.json"),
    *(
        "*.jinja",
        "chat_template*",
        "readme*",
        "license*",
        "notice*",
        "*.py",
        "lexicon*",
        *_OF_WORDS,
    ),
)
"""The only companions taken when the folder may be a project of the caller's own."""
_SUBFOLDERS = ("[0-9]_*", "[0-9][0-9]_*", "tokenizer*", "*processor*", "*extractor*", "*templates")
"""The subfolders with companions. sentence-transformers numbers its modules, as in `1_Pooling`."""
_OF_ANY_SIZE = (
    *_OF_A_TOKENIZER,
    "*tokeniz*",
    "*vocab*",
    "tokens.*",
    "merges*",
    "tekken*",
    "*lexi*",
)
_LARGEST_OTHER = 20_000_000
"""The size limit for files not in `_OF_ANY_SIZE`. A larger one is a data set, not a config."""
_MOST_LISTED = 5


def find_companions(
    root: Path, home: Path, only_well_known: bool = False
) -> tuple[dict[str, Path], list[str]]:
    """Return the companions by their paths beside the parts, and notes on what is left out.

    They are looked for in `home`, the model's folder, and above it up to `root`. Of two files with
    one name, the one nearer to the model wins. A folder with a vocabulary of its own, unless it is
    named `onnx`, takes no tokenizer files from above.
    """
    places = [place for place in (*reversed(home.parents), home) if place.is_relative_to(root)]
    found: dict[str, Path] = {}
    for place in places:
        nearer = dict(_candidates(place, places))
        if place.name.lower() != "onnx" and any(_matches(name, _VOCABULARIES) for name in nearer):
            found = {name: path for name, path in found.items() if not _matches(name, _OF_WORDS)}
        found |= nearer
    companions, notes = {}, []
    for name, path in found.items():
        is_doubtful = only_well_known and not _matches(PurePosixPath(name).name, _WELL_KNOWN)
        doubt = "it has no well-known name, and only the model's file was given"
        if fault := _why_left_out(name, path, root) or (is_doubtful and doubt):
            notes.append(f"{name!r} is not copied to the parts: {fault}.")
        else:
            companions[name] = path
    if others := [f"'{path.name}/'" for place in places for path in _unknown(place, places)]:
        notes.append(
            f"Of the subfolders, only a tokenizer's and modules such as '1_Pooling/' are copied to "
            f"the parts, and so not {first_few(others, _MOST_LISTED)}."
        )
    return companions, notes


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

    A link may also lead into the `blobs` of any folder above, as a snapshot's do in a hub's cache.
    """
    root, target = real_path(folder), real_path(path)
    if not any(map(target.is_relative_to, [root, *(above / "blobs" for above in root.parents)])):
        return "it leads outside the folder"
    return None if target.is_file() else "there is no such file"


def is_a_model(path: Path) -> bool:
    return path.name.lower().endswith(".onnx") and not path.is_dir()


def _candidates(place: Path, places: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the possible companions in one folder, each after its path beside the parts."""
    for path in own_files(place):
        if not path.is_dir():
            name = path.name.replace("\\", "/")  # a zip from Windows may unpack to such names
            yield from [(name, path)] if _matches(PurePosixPath(name).name, _COMPANIONS) else []
        elif _matches(path.name, _SUBFOLDERS) and (
            _holds_no_model(path, places) or _matches(path.name, ["tokenizer*"])
        ):
            files = (each for each in own_files(path) if not each.is_dir())
            yield from ((f"{path.name}/{each.name}", each) for each in files)


def _unknown(place: Path, places: Sequence[Path]) -> Iterator[Path]:
    """Yield the subfolders that are left out, though they have files such as configs."""
    for path in (path for path in own_files(place) if path.is_dir()):
        is_other = not _matches(path.name, _SUBFOLDERS) and _holds_no_model(path, places)
        if is_other and any(_matches(each.name, _COMPANIONS) for each in own_files(path)):
            yield path


def _holds_no_model(folder: Path, places: Sequence[Path]) -> bool:
    return folder not in places and not any(map(is_a_model, folder.glob("*")))


def _why_left_out(name: str, path: Path, root: Path) -> str | None:
    if name.lower() == NAME:
        return "the parts have their own"
    if "\\" in name or {"", ".", ".."} & {*name.split("/")}:
        return "its name is no path within a folder"
    if not _matches(base := PurePosixPath(name).name, _COMPANIONS):
        return "it is no tokenizer and no config"
    if fault := why_not_within(path, root):
        return fault
    if not os.access(path, os.R_OK):
        return "it cannot be read"
    if (size := path.stat().st_size) > _LARGEST_OTHER and not _matches(base, _OF_ANY_SIZE):
        return f"at {format_size(size)}, it is too large for a config"
    return None


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)
