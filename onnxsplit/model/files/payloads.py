"""Payloads: bytes that stay where they are, usually in a file, until they are read or written."""

import errno
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...errors import InputError
from ...progress import Advance, phase

CHUNK = 1 << 20
_KERNEL_CHUNK = 64 << 20
_CANNOT_COPY_IN_KERNEL = {errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM}

WRITERS = 2
"""The files written at once. A second stream keeps the disk busy; more would make it seek."""


class Payload(ABC):
    """A sequence of bytes of known size that can be read in bounded memory."""

    size: int

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop`, both within the payload."""

    def span(self, start: int, stop: int) -> "Payload":
        """Return the bytes from `start` to `stop` as a payload, without reading them."""
        return Strided(self, self.size, start, stop - start, stop - start)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, CHUNK):
            yield self.read(start, min(start + CHUNK, self.size))

    def whole(self) -> bytes:
        return self.read(0, self.size)

    def write_to(self, file: BinaryIO, advance: Advance) -> None:
        """Write all the bytes to a file, and report each amount written to `advance`."""
        for chunk in self.chunks():
            advance(file.write(chunk))

    def equals(self, other: "Payload") -> bool:
        return self.size == other.size and self.first_difference(other) is None

    def first_difference(self, other: "Payload") -> int | None:
        """Return the offset at which two payloads of one size first differ, if they do."""
        if self == other:  # the same range of the same file
            return None
        for index, (ours, theirs) in enumerate(zip(self.chunks(), other.chunks(), strict=True)):
            if ours != theirs:
                unequal = np.frombuffer(ours, np.uint8) != np.frombuffer(theirs, np.uint8)
                return index * CHUNK + int(unequal.argmax())
        return None


class InMemory(Payload):
    """Bytes that are already in memory."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = memoryview(data)
        self.size = len(data)

    def read(self, start: int, stop: int) -> bytes:
        return bytes(self._data[start:stop])

    def span(self, start: int, stop: int) -> Payload:
        return InMemory(self._data[start:stop])


@dataclass(frozen=True)
class FileRange(Payload):
    """A range of bytes in a file."""

    path: Path
    offset: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "FileRange":
        """Return the range that covers a whole file."""
        return cls(path, 0, path.stat().st_size)

    def read(self, start: int, stop: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.offset + start)
            data = file.read(stop - start)
        if len(data) != stop - start:
            raise InputError(f"{str(self.path)!r} shrank while it was being read. Try again.")
        return data

    def span(self, start: int, stop: int) -> Payload:
        return FileRange(self.path, self.offset + start, stop - start)

    def write_to(self, file: BinaryIO, advance: Advance) -> None:
        copied = self._copy_in_kernel(file, advance) if hasattr(os, "copy_file_range") else 0
        Payload.write_to(self.span(copied, self.size), file, advance)

    def _copy_in_kernel(self, file: BinaryIO, advance: Advance) -> int:
        """Copy with `copy_file_range` as far as the file systems allow. Return the bytes copied."""
        file.flush()
        copied = 0
        with open(self.path, "rb", buffering=0) as source:
            while wanted := min(self.size - copied, _KERNEL_CHUNK):
                try:
                    done = os.copy_file_range(
                        source.fileno(), file.fileno(), wanted, self.offset + copied
                    )
                except OSError as error:
                    if error.errno not in _CANNOT_COPY_IN_KERNEL:
                        raise
                    break
                if not done:
                    break
                copied += done
                advance(done)
        return copied


@dataclass(frozen=True)
class Strided(Payload):
    """A slice along an inner axis: `width` bytes at `skip` in each row of `stride` bytes."""

    source: Payload
    stride: int
    skip: int
    width: int
    size: int

    def read(self, start: int, stop: int) -> bytes:
        fragments = []
        while start < stop:
            row, column = divmod(start, self.width)
            base = row * self.stride
            rows = 0 if column else min((stop - start) // self.width, CHUNK // self.stride)
            if rows:
                block = np.frombuffer(self.source.read(base, base + rows * self.stride), np.uint8)
                fragment = block.reshape(rows, -1)[:, self.skip : self.skip + self.width].tobytes()
            else:
                first = base + self.skip + column
                fragment = self.source.read(first, first + min(self.width - column, stop - start))
            fragments.append(fragment)
            start += len(fragment)
        return b"".join(fragments)


class Joined(Payload):
    """The concatenation of some bytes and payloads."""

    def __init__(self, *fragments: "bytes | Payload") -> None:
        self._fragments: list[Payload] = []
        pending: list[bytes] = []
        for fragment in fragments:
            if isinstance(fragment, bytes):
                pending.append(fragment)
            else:
                self._fragments += [InMemory(b"".join(pending)), fragment]
                pending = []
        self._fragments.append(InMemory(b"".join(pending)))
        self.size = sum(fragment.size for fragment in self._fragments)

    def read(self, start: int, stop: int) -> bytes:
        found = []
        for fragment in self._fragments:
            if start < fragment.size and stop > 0:
                found.append(fragment.read(max(start, 0), min(stop, fragment.size)))
            start, stop = start - fragment.size, stop - fragment.size
        return b"".join(found)

    def write_to(self, file: BinaryIO, advance: Advance) -> None:
        for fragment in self._fragments:
            fragment.write_to(file, advance)


def write_files(folder: Path, files: Mapping[str, Payload], made_from: Iterable[Path] = ()) -> None:
    """Write each payload to the file of its name in a folder. The first failure stops the rest.

    Nobody may read the new files who may not read those that they are `made_from`.
    """
    stop = threading.Event()
    mode = 0o600 | reduce(and_, (path.stat().st_mode for path in made_from), 0o666)

    def report(amount: int) -> None:
        if stop.is_set():
            raise CancelledError
        advance(amount)

    def write(name: str) -> None:
        report(0)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb", opener=partial(os.open, mode=mode)) as file:
            files[name].write_to(file, report)

    total = sum(payload.size for payload in files.values())
    with phase("write", total) as advance, ThreadPoolExecutor(WRITERS) as pool:
        try:
            done, _ = wait([pool.submit(write, name) for name in files], None, FIRST_EXCEPTION)
            for future in done:
                future.result()
        finally:
            stop.set()
