"""What the names of ports and axes suggest about their roles.

This is the weakest evidence, and no other module searches a name for words.
"""

import re
from collections.abc import Container, Sequence

from ...inputs.roles import (
    HAS_PAST,
    LAST_INDEX,
    MASK,
    NEW_COUNT,
    PAST_COUNT,
    POSITIONS,
    TOTAL_COUNT,
)
from ..graph.value_type import Dim

_PAST = re.compile(r"(?<![a-z])past(_key_values|_states)?(?![a-z])", re.IGNORECASE)
_STATE = re.compile(r"cache|state|(?<![a-z])kv?(?![a-z])", re.IGNORECASE)
_IN = re.compile(r"(?<![a-z])(in|input|prev|old)(?![a-z])", re.IGNORECASE)
_SUGGESTED_KINDS = [
    (MASK, "mask"),
    (HAS_PAST, "use_(cache|past)"),
    (LAST_INDEX, "seqlens_k"),
    (PAST_COUNT, "past.*len|start_pos|offset"),
    (POSITIONS, "position|input_pos"),
    (TOTAL_COUNT, "total.*len"),
    (NEW_COUNT, "len(gth)?s?($|_)|seqlen"),
]


def present_of(past: str, outputs: Container[str]) -> str | None:
    """Return the output that is spelled as `present.0.key` is for `past_key_values.0.key`."""
    words = ("present", "present_key_values", "present_states", "new")
    return _first_of([_PAST.sub(word, str(past), count=1) for word in words], past, outputs)


def successor_of(state: str, outputs: Container[str]) -> str | None:
    """Return the output that is spelled as `new_state` or `state_out` is for `state`."""
    if not _STATE.search(state := str(state)):
        return None
    words = ("new", "next", "out", "output", "updated")
    spellings = [form for word in words for form in (f"{word}_{state}", f"{state}_{word}")]
    return _first_of([*spellings, *(_IN.sub(w, state, count=1) for w in words)], state, outputs)


def suggested_kind(name: str) -> str | None:
    """Return the kind of input that a name suggests, if any."""
    label = str(name).lower()
    return next((kind for kind, words in _SUGGESTED_KINDS if re.search(words, label)), None)


def is_an_encoders(name: str) -> bool:
    """Tell whether a name marks a decoder's input or cache as coming from the encoder.

    Such a value describes the encoder's input, which does not grow.
    """
    return bool(re.search("encoder|cross|memory", str(name).lower()))


def is_audio(name: str) -> bool:
    return bool(re.search("audio|wav|speech|signal|pcm|input_values", str(name).lower()))


def is_a_sample_rate(name: str) -> bool:
    return bool(re.fullmatch("sr|sampl(e|ing)_rate", str(name).lower()))


def measured_by(count: str, inputs: Sequence[str]) -> str | None:
    """Return the input that a count is named after, as `audio` is by `audio_lengths`."""
    return next((name for name in inputs if str(count).lower().startswith(str(name).lower())), None)


def is_a_batch(dim: Dim) -> bool:
    return _says(dim, "batch")


def is_along_time(dim: Dim) -> bool:
    """Tell whether an axis is named like a length in tokens, frames or samples."""
    return _says(dim, "seq|len|time|frame|token|sample|past|total|cache")


def includes_the_past(dim: Dim) -> bool:
    """Tell whether an axis is named like a length that counts the earlier tokens."""
    return _says(dim, "past|total")


def is_a_channel(dim: Dim) -> bool:
    return _says(dim, "channel")


def may_count_rows(axis: int, dim: Dim) -> bool:
    """Tell whether an axis is named as a batch, or comes first and is not named for time.

    A sample keeps such an axis short, whether it is the model's batch or another.
    """
    return is_a_batch(dim) or (axis == 0 and not is_along_time(dim))


def _says(dim: Dim, words: str) -> bool:
    return isinstance(dim, str) and bool(re.search(words, dim.lower()))


def _first_of(spellings: Sequence[str], name: str, outputs: Container[str]) -> str | None:
    return next((each for each in spellings if each != name and each in outputs), None)
