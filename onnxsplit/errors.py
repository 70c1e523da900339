"""The package's errors. Each message names the culprit, the cause and the next step."""

import difflib
from collections.abc import Iterable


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
