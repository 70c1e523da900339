"""Comparing the parts on disk with the model, byte for byte. Samples miss most of an embedding."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import InputError, VerificationError
from ..graph.interface import input_ports, output_ports
from ..graph.luggage import item_name
from ..model.compare import difference
from ..model.model import Item, Model, function_id
from ..model.read import read_model
from ..ports import Port
from ..progress import Advance, phase
from .manifest import Manifest, PartEntry, from_ranges


def read_part(folder: Path, entry: PartEntry) -> tuple[Model, list[int], list[int]]:
    """Return a part, and the indices of its nodes and weights in the whole model."""
    part = read_model(folder / entry.files[0])
    ranges = from_ranges(entry.nodes), from_ranges(entry.weights)
    fault = None
    if [sum(map(len, runs)) for runs in ranges] != [len(part.nodes), len(part.weights)]:
        fault = "nodes or weights"
    elif input_ports(part) != _plain(entry.inputs) or output_ports(part) != entry.outputs:
        fault = "inputs or outputs"
    if fault:
        raise InputError(
            f"{entry.files[0]!r} has other {fault} than the manifest lists: it was edited or "
            "swapped. Split the model again."
        )
    return part, list(chain(*ranges[0])), list(chain(*ranges[1]))


def audit(folder: Path, manifest: Manifest, model: Model) -> None:
    """Raise VerificationError unless the parts hold all of the model, and nothing else."""
    if (input_ports(model), output_ports(model)) != (manifest.inputs, manifest.outputs):
        raise VerificationError(f"{model.name!r} has other inputs or outputs than the parts")
    unseen: set[Item[Any]] = {*model.nodes, *model.weights}
    with phase("compare bytes", sum(entry.size for entry in manifest.parts)) as advance:
        for entry in manifest.parts:
            try:
                unseen.difference_update(_audit_part(folder, entry, model, advance))
            except InputError as error:
                raise VerificationError(str(error).rpartition(". ")[0] or str(error)) from error
    if unseen:
        raise VerificationError(f"no part holds {min(map(item_name, unseen))!r}")


def _audit_part(folder: Path, entry: PartEntry, model: Model, advance: Advance) -> list[Item[Any]]:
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


def _plain(inlets: Sequence[Port]) -> list[Port]:
    return [Port(*(getattr(inlet, field.name) for field in fields(Port))) for inlet in inlets]
