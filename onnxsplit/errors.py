"""The package's errors, and the limits beyond which it refuses input."""

import difflib
from collections.abc import Iterable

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


class OnnxSplitError(Exception):
    """The root of every error that onnxsplit raises on purpose."""


class InputError(OnnxSplitError, ValueError):
    """A file or an argument cannot be used."""


class InputTypeError(OnnxSplitError, TypeError):
    """An argument has the wrong type."""


class InfeasibleError(OnnxSplitError, RuntimeError):
    """The options are well formed, but no plan meets them."""


class DeviceError(OnnxSplitError, RuntimeError):
    """A device, or the software that drives it, is not there."""


class RunError(OnnxSplitError, RuntimeError):
    """onnxruntime could not load or run a model or a part."""


class VerificationError(OnnxSplitError, RuntimeError):
    """The parts differ from the model."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known names nearest to `name`, or nothing."""
    near = difflib.get_close_matches(name, [k for k in known if isinstance(k, str)], cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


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
