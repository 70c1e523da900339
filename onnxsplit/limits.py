"""Limits on what is accepted, set far above what real models need."""

from .errors import InputError

MAX_NODES = 2_000_000
"""Nodes in a model, with a function's counted once for each call; likewise weights."""

MAX_NESTING = 30
"""Subgraphs within subgraphs. protobuf itself stops at about 32."""

MAX_CALL_DEPTH = 100
"""Functions that call functions."""

MAX_SAMPLE_BYTES = 2**30
"""All the inputs of one generated sample."""

MAX_THREADS = 4096
"""Threads for one stage."""

MAX_MESSAGE_BYTES = 2**31 - 1
"""One .onnx file, by protobuf's rules."""


def too_many_nodes() -> InputError:
    return InputError(
        f"the model has more than {MAX_NODES:,} nodes or weights, which is the limit. "
        "Export it with its loops rolled up, or in pieces."
    )


def too_deep() -> InputError:
    return InputError(
        f"the model nests subgraphs more than {MAX_NESTING} deep, which is the limit. "
        "Flatten its control flow."
    )
