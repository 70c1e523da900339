"""Telling which tensors are byte-identical, while reading as little as possible."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

from onnx import TensorProto

from ..model.payload import Payload
from ..model.store import Store, markers
from ..model.tensors import raw_bytes
from ..progress import count


class DuplicateFinder:
    """A finder of byte-identical tensors. It remembers each marker, so a payload is hashed once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._originals: dict[bytes, bytes] = {}
        self._by_hash: dict[Hashable, list[tuple[bytes, Payload]]] = defaultdict(list)

    def classes(self, tensors: Sequence[TensorProto]) -> list[Hashable]:
        """Return a key for each tensor; keys are equal just when type, shape and bytes are."""
        forms = [(tensor.data_type, *tensor.dims) for tensor in tensors]
        alike: dict[Hashable, int] = defaultdict(int)
        for form in forms:
            alike[form] += 1
        return [
            (form, self._identity(tensor, form) if alike[form] > 1 else None)
            for tensor, form in zip(tensors, forms, strict=True)
        ]

    def _identity(self, tensor: TensorProto, form: Hashable) -> Hashable:
        """Return a small tensor's data, or else the marker of the first tensor with equal data."""
        textual = tensor.data_type == TensorProto.STRING
        found = markers(tensor.SerializeToString())
        if not found:
            return tuple(tensor.string_data) if textual else raw_bytes(tensor, self._store).whole()
        if found[0] in self._originals:
            count("hash cache hits")
            return self._originals[found[0]]
        count("tensors hashed")
        data = self._store[found[0]].fields() if textual else raw_bytes(tensor, self._store)
        checksum = 0
        for chunk in data.chunks():
            checksum = zlib.crc32(chunk, checksum)
        suspects = self._by_hash[form, checksum]
        original = next((m for m, other in suspects if data.equals(other)), None)
        if original is None:
            suspects.append((found[0], data))
        return self._originals.setdefault(found[0], original or found[0])
