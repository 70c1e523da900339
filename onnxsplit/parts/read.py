"""Reading a part back from its folder."""

from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path

from ..errors import InputError
from ..folder.manifest import PartEntry, from_ranges
from ..graph.interface import input_ports, output_ports
from ..model.contexts import check_context_files, context_names, context_nodes
from ..model.read import read_file
from ..ort.ports import Port
from .build import Part


def read_part(folder: Path, entry: PartEntry) -> Part:
    part = read_file(folder / entry.files[0])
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
    return Part(part, list(chain(*ranges[0])), list(chain(*ranges[1])))


def with_its_contexts(folder: Path, entry: PartEntry) -> PartEntry:
    """Read a part, and list its compiled code. Where that is the model's own, no manifest does."""
    path, files, size = folder / entry.files[0], list(entry.files), entry.size
    part = replace(read_part(folder, entry).model, path=path)
    check_context_files(part)
    for name in context_names(context_nodes(part)):
        if name not in entry.beside:
            files.append((path.parent / name).relative_to(folder).as_posix())
            size += (path.parent / name).stat().st_size
    return replace(entry, files=files, size=size)


def _plain(ports: Sequence[Port]) -> list[Port]:
    return [Port(*(getattr(port, field.name) for field in fields(Port))) for port in ports]
