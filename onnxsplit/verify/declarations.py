"""Checking the shapes that a part declares for its inputs against the tensors that reach it."""

from collections import defaultdict

from ..folder.manifest import Manifest
from ..ort.feeds import Feeds
from ..ort.values import Values, shape_of


class Contradicted(Exception):
    """A tensor that crosses a cut with another shape than is declared for it."""

    def __init__(self, name: str, rank_holds: bool) -> None:
        super().__init__(name)
        self.name, self.rank_holds = name, rank_holds


def check_declarations(manifest: Manifest, index: int, feeds: Feeds, inputs: Values) -> None:
    """Raise Contradicted if a tensor that part `index` gets from another is not as declared.

    `feeds` is the sample, and `inputs` what the part is about to read. An axis that shares its
    name with an axis of the model's inputs must have that axis's size in the sample.
    """
    named_sizes = defaultdict(set)
    for port in manifest.inputs:
        if port.shape and port.name in feeds:
            for dim, size in zip(port.shape, shape_of(feeds[port.name]), strict=True):
                named_sizes[dim].add(size)
    given = {port.name for port in manifest.inputs}
    for port in manifest.parts[index].inputs:
        if port.shape is None or port.name in given:
            continue
        shape = shape_of(inputs[port.name])
        if len(shape) != len(port.shape):
            raise Contradicted(port.name, rank_holds=False)
        for dim, size in zip(port.shape, shape, strict=True):
            declared = named_sizes.get(dim, {size}) if isinstance(dim, str) else {dim}
            if dim is not None and declared != {size}:
                raise Contradicted(port.name, rank_holds=True)
