"""Encoding built parts as files, and describing them in a manifest."""

from collections.abc import Sequence
from dataclasses import asdict

from ..cuts.partition import Partition
from ..folder.manifest import (
    ROLES_VERSION,
    Manifest,
    PartEntry,
    PartInput,
    RewriteEntry,
    TypeEntry,
    part_names,
    to_ranges,
)
from ..graph.attention import cuda_kernels, prepacked_kernels
from ..graph.flow import Flow
from ..graph.infinities import sources_of_infinity
from ..graph.interface import input_ports, output_ports
from ..graph.operators import NEED_PREPACKING, SHAPE_READERS
from ..model.walk import every_node
from ..model.write import EncodedModel, ExternalData, encode_files
from ..rewrite.apply import REWRITERS
from ..rewrite.records import Applied
from .build import Part


def encode_parts(parts: Sequence[Part], external_data: ExternalData) -> list[EncodedModel]:
    return [
        encode_files(part.model, name, external_data)
        for name, part in zip(part_names(len(parts)), parts, strict=True)
    ]


def describe(
    partition: Partition,
    parts: Sequence[Part],
    encoded: Sequence[EncodedModel],
    rewrites: Sequence[Applied],
    lean: bool = False,
) -> Manifest:
    """Return the manifest of newly built parts, which has no checksums or proofs yet.

    `lean` says that they were planned under a cap on memory.
    """
    analysis = partition.ordering.analysis
    model, flow = analysis.model, analysis.flow
    emitter: dict[str, int] = {}
    entries = []
    for index, (part, files) in enumerate(zip(parts, encoded, strict=True)):
        outputs, held = output_ports(part.model), set(part.nodes)
        passed_on = {port.name for port in outputs}
        ports = [
            PartInput(
                **asdict(port),
                from_part=emitter.get(port.name),
                shape_only=port.name not in passed_on and _only_measured(flow, port.name, held),
            )
            for port in input_ports(part.model)
        ]
        prepack = not lean or any(
            node.op_type in NEED_PREPACKING for node in every_node(part.model)
        )
        tasks, boundary = partition.contents[index].tasks, partition.contents[index].boundary
        halves = [p.name for p in outputs if p.type == "tensor(float16)" and p.name in boundary]
        kernels = cuda_kernels(flow, tasks, analysis.types, analysis.shapes)
        entries.append(
            PartEntry(
                files=list(files.files),
                size=files.size,
                inputs=ports,
                outputs=outputs,
                nodes=to_ranges(part.nodes),
                weights=to_ranges(part.weights),
                lean=lean,
                prepack=prepack,
                cuda_kernels=sorted(kernels | prepacked_kernels(part.model)),
                infinities=sources_of_infinity(part.model, halves),
                cpu_only=bool(partition.forced_by(index)),
                forced_by=list(partition.forced_by(index)),
            )
        )
        emitter |= dict.fromkeys(passed_on, index)
    return Manifest(
        relay=partition.ordering.relay,
        inputs=input_ports(model),
        outputs=output_ports(model),
        roles=analysis.roles,
        roles_version=ROLES_VERSION,
        accelerator_share=partition.placement.share if partition.placement else None,
        rewrites=[_entry(applied) for applied in rewrites],
        parts=entries,
        checksums={},
    )


def _entry(applied: Applied) -> RewriteEntry:
    rewrite = applied.rewrite
    types = [
        TypeEntry(name, element, None if dims is None else list(dims))
        for name, (element, dims) in rewrite.types.items()
    ]
    version, points = REWRITERS[rewrite.kind].version, list(rewrite.divide_at)
    return RewriteEntry(rewrite.kind, version, applied.summary, rewrite.target, points, types)


def _only_measured(flow: Flow, name: str, nodes: set[int]) -> bool:
    """Tell whether some of `nodes` read the value `name`, and all of those read only its shape."""
    readers = [flow.ops[reader] for reader in flow.readers.get(name, ()) if reader in nodes]
    return bool(readers) and SHAPE_READERS.issuperset(readers)
