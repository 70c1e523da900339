"""Limits on what is accepted, set far above what real models need."""

from .errors import InputError

MAX_NODES = 2_000_000
"""The most nodes in a model, with a function's counted once for each call; likewise weights."""

MAX_NESTING = 30
"""The deepest nesting of subgraphs. protobuf itself stops at about 32."""

MAX_CALL_DEPTH = 100
"""The deepest nesting of function calls."""

MAX_SAMPLE_BYTES = 2**30
"""The most bytes in all the inputs of one generated sample."""

MAX_THREADS = 4096
"""The most threads for one stage, and the most sequences in a benchmark."""

MAX_MESSAGE_BYTES = 2**31 - 1
"""The largest .onnx file that protobuf allows."""


def too_many_nodes() -> InputError:
    return InputError(
        f"the model has more than {MAX_NODES:,} nodes or weights, which is the limit. "
        "Export it with its loops rolled up, or as several models."
    )


def too_deep() -> InputError:
    return InputError(
        f"the model nests subgraphs more than {MAX_NESTING} deep, which is the limit. "
        "Flatten its control flow."
    )
