"""Reading a part back from its folder."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import chain
from pathlib import Path

from ..errors import InputError
from ..folder.manifest import PartEntry, from_ranges
from ..graph.interface import input_ports, output_ports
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


def _plain(ports: Sequence[Port]) -> list[Port]:
    return [Port(*(getattr(port, field.name) for field in fields(Port))) for port in ports]
