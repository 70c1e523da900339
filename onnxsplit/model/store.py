"""Where large payloads wait while their messages are handled without them.

A message that lost a payload holds a *marker* in its place: a field that protobuf does not know
and therefore carries through every copy and edit. The writer puts the payload back.
"""

import itertools
import os
import re
from typing import NamedTuple

from google.protobuf.message import Message

from . import wire
from .payload import Joined, Payload

MARKER = wire.delimited(2**29 - 1)

# Random, so that no file can hold a marker and thereby name another file's bytes.
_PREFIX = wire.head(MARKER, 20) + os.urandom(12)
_PATTERN = re.compile(re.escape(_PREFIX) + b".{8}", re.DOTALL)
_serials = itertools.count()


class Content(NamedTuple):
    """What a marker stands for: the body of the field `tag`, or whole fields if `tag` is 0."""

    payload: Payload
    tag: int = 0
    stub_size: int = 0
    """The size of the stub beside the marker. The payload repeats the stub, and so replaces it."""

    def fields(self) -> Payload:
        """Return the content as whole encoded fields, with their tags and lengths."""
        if not self.tag:
            return self.payload
        return Joined(wire.head(self.tag, self.payload.size), self.payload)


class Store(dict[bytes, Content]):
    """The content that each marker stands for. Markers are never reused, so each is a stable id."""

    def add(self, content: Content) -> bytes:
        """Keep some content, and return a new marker for it."""
        marker = _PREFIX + next(_serials).to_bytes(8, "little")
        self[marker] = content
        return marker

    def content_of(self, message: Message) -> Content | None:
        """Return the content of the marker in a tensor or a list attribute, if it has one."""
        found = markers(message.SerializeToString())
        return self[found[0]] if found else None

    def full_size(self, encoded: bytes) -> int:
        """Return the size of a message with its payloads back in place."""
        if _PREFIX not in encoded:
            return len(encoded)
        gained = (self[m].payload.size - self[m].stub_size - len(m) for m in markers(encoded))
        return len(encoded) + sum(gained)


def has_markers(encoded: bytes) -> bool:
    return _PREFIX in encoded


def markers(encoded: bytes) -> list[bytes]:
    return _PATTERN.findall(encoded)


def blank_markers(encoded: bytes) -> bytes:
    """Make all markers alike, so that messages compare by structure alone."""
    return _PATTERN.sub(lambda match: _PREFIX, encoded)
