"""Comparing the parts on disk with the model, byte for byte. Samples miss most of an embedding."""

from pathlib import Path
from typing import Any

from ..errors import InputError, VerificationError
from ..folder.manifest import Manifest, PartEntry
from ..graph.interface import input_ports, output_ports
from ..graph.step_constants import item_name
from ..model.model import Item, Model, function_id
from ..parts.read import read_part
from ..progress import Advance, phase
from .items import difference


def check_contents(folder: Path, manifest: Manifest, model: Model) -> None:
    """Raise VerificationError unless the parts hold all of the model, and nothing else."""
    if (input_ports(model), output_ports(model)) != (manifest.inputs, manifest.outputs):
        raise VerificationError(f"{model.name!r} has other inputs or outputs than the parts")
    unseen: set[Item[Any]] = {*model.nodes, *model.weights}
    with phase("compare bytes", sum(entry.size for entry in manifest.parts)) as advance:
        for entry in manifest.parts:
            try:
                unseen.difference_update(_check_part(folder, entry, model, advance))
            except InputError as error:
                raise VerificationError(str(error).rpartition(". ")[0] or str(error)) from error
    if unseen:
        raise VerificationError(f"no part holds {min(map(item_name, unseen))!r}")


def _check_part(folder: Path, entry: PartEntry, model: Model, advance: Advance) -> list[Item[Any]]:
    part, nodes, weights = read_part(folder, entry)
    for field in ("ir_version", "opset_import", "metadata_props"):
        if getattr(part.header, field) != getattr(model.header, field):
            raise VerificationError(f"{entry.files[0]!r} has another {field} than the model")
    functions = {function_id(item.proto): item for item in model.functions}
    try:
        originals: list[Item[Any]] = [model.nodes[index] for index in nodes]
        originals += [model.weights[index] for index in weights]
        originals += [functions[function_id(item.proto)] for item in part.functions]
    except LookupError as error:
        raise VerificationError(f"{entry.files[0]!r} holds more than the model does") from error
    items: list[Item[Any]] = [*part.nodes, *part.weights, *part.functions]
    for item, original in zip(items, originals, strict=True):
        if fault := difference(item, part.store, original, model.store):
            raise VerificationError(
                f"{item_name(item)!r} in {entry.files[0]!r} is not as in the model: it {fault}"
            )
        advance(item.size)
    return originals
