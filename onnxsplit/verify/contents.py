"""Comparing the nodes and weights of the parts on disk with the model's, byte for byte.

Comparing outputs would not be enough: a few samples read only a few rows of an embedding.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, VerificationError
from ..folder.manifest import Manifest, PartEntry
from ..model.files.data_files import context_names, context_nodes
from ..model.files.equality import difference
from ..model.files.model import Item, Model, function_id
from ..model.files.payloads import FileRange
from ..model.graph.flow import Flow, input_ports, output_ports
from ..model.graph.part_contents import item_name
from ..progress import Advance, phase
from ..split.parts.merging import merge_parts
from ..split.parts.stored import read_part
from ..split.parts.writer import Part
from .claims import check_part, check_sizes, check_wiring
from .equivalence import Equivalence


def check_contents(folder: Path, manifest: Manifest, source: Flow) -> Equivalence | None:
    """Raise VerificationError unless the parts hold the model.

    If the model was rewritten, return the comparison, which says what is left for runs to check.
    """
    model = source.model
    if (input_ports(model), output_ports(model)) != (manifest.inputs, manifest.outputs):
        raise VerificationError(f"{model.name!r} has other inputs or outputs than the parts")
    with (
        phase("compare bytes", sum(entry.size for entry in manifest.parts)) as advance,
        _as_a_difference(),
    ):
        parts = (_checked_part(folder, manifest, entry, model) for entry in manifest.parts)
        if not manifest.rewrites:
            _check_unchanged(manifest, parts, model, advance)
            return None
        stored = list(parts)
        _check_copies(manifest, stored)
        equivalence = Equivalence(source, Flow(merge_parts(manifest, stored)))
        equivalence.check(advance)
        return equivalence


def check_alone(folder: Path, manifest: Manifest) -> None:
    """Raise VerificationError unless the parts agree with their manifest. No model is needed."""
    with _as_a_difference():
        for entry in manifest.parts:
            check_part(folder, manifest, entry, read_part(folder, entry).model)
        check_sizes(folder, manifest)
        check_wiring(manifest)


@contextmanager
def _as_a_difference() -> Iterator[None]:
    """Turn the InputError of an unreadable part into a VerificationError, less its advice."""
    try:
        yield
    except InputError as error:
        raise VerificationError(str(error).rpartition(". ")[0] or str(error)) from error


def _checked_part(folder: Path, manifest: Manifest, entry: PartEntry, model: Model) -> Part:
    """Read a part, and check its header, its manifest entry and its compiled code."""
    part, name = read_part(folder, entry), entry.files[0]
    header = part.model.header
    for field in ("ir_version", "metadata_props"):
        if getattr(header, field) != getattr(model.header, field):
            raise VerificationError(f"{name!r} has another {field} than the model")
    # A rewrite may have appended opsets to the model's.
    if header.opset_import[: len(model.header.opset_import)] != model.header.opset_import[:]:
        raise VerificationError(f"{name!r} has another opset_import than the model")
    check_part(folder, manifest, entry, part.model)
    _check_contexts(folder, entry, part.model, model)
    return part


def _check_contexts(folder: Path, entry: PartEntry, part: Model, model: Model) -> None:
    """Check that the files which a part's EPContext nodes name are beside it, and unchanged."""
    for name in model.context_files.keys() & context_names(context_nodes(part)):
        path = (folder / entry.files[0]).parent / name
        if not path.is_file():
            raise VerificationError(f"{name!r}, which {entry.files[0]!r} needs, is not beside it")
        if not FileRange.of(path).equals(model.context_files[name]):
            raise VerificationError(f"{name!r} is not as it is beside the model")


def _check_unchanged(
    manifest: Manifest, parts: Iterable[Part], model: Model, advance: Advance
) -> None:
    """Check that parts without rewrites hold all of the model and no more, encoded as it is."""
    originals = _by_place(
        Part(model, list(range(len(model.nodes))), list(range(len(model.weights))))
    )
    unseen: set[Item[Any]] = {*model.nodes, *model.weights}
    for entry, part in zip(manifest.parts, parts, strict=True):
        for place, item in _by_place(part).items():
            if place not in originals:
                raise VerificationError(f"{entry.files[0]!r} holds more than the model does")
            if fault := difference(item, part.model.store, originals[place], model.store):
                raise VerificationError(
                    f"{item_name(item)!r} in {entry.files[0]!r} is not as in the model: it {fault}"
                )
            unseen.discard(originals[place])
            advance(item.size)
    if unseen:
        raise VerificationError(f"no part holds {min(map(item_name, unseen))!r}")


def _check_copies(manifest: Manifest, parts: Sequence[Part]) -> None:
    """Check that what several parts hold is alike in each, since merging keeps only one copy."""
    first: dict[Hashable, tuple[Item[Any], Model]] = {}
    for entry, part in zip(manifest.parts, parts, strict=True):
        if part.model.header.opset_import != parts[0].model.header.opset_import:
            raise VerificationError(
                f"{entry.files[0]!r} has another opset_import than the first part"
            )
        for place, item in _by_place(part).items():
            copied, holder = first.setdefault(place, (item, part.model))
            if fault := difference(item, part.model.store, copied, holder.store):
                raise VerificationError(
                    f"{item_name(item)!r} in {entry.files[0]!r} is not as in an earlier part: "
                    f"it {fault}"
                )


def _by_place(part: Part) -> dict[Hashable, Item[Any]]:
    """Key a part's items by their places in the whole model."""
    model = part.model
    if len(set(part.nodes)) + len(set(part.weights)) != len(model.nodes) + len(model.weights):
        raise VerificationError(f"the manifest gives two items of {model.name!r} one place")
    return {
        **{("node", index): item for index, item in zip(part.nodes, model.nodes, strict=True)},
        **{
            ("weight", index): item for index, item in zip(part.weights, model.weights, strict=True)
        },
        **{function_id(item.proto): item for item in model.functions},
    }
