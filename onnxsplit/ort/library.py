"""Importing onnxruntime, shortening its error messages, and copying its objects."""

import os
import re
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from ..errors import DeviceError

INSTALL_FOR_CUDA = (
    "pip uninstall -y onnxruntime onnxruntime-gpu && pip install -r requirements-gpu.txt"
)
NO_MEMORY = "not enough memory"
_OUT_OF_MEMORY = re.compile(
    "out of memory|(Failed to|Unable to|Cannot) allocate|ALLOC_FAILED|Available memory of|bad_alloc"
)


@cache
def import_ort() -> Any:
    """Import onnxruntime, when it is first needed and without its telemetry."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        module = import_module("onnxruntime")
        module.InferenceSession  # noqa: B018 - missing if an overlapping build was removed
    except (ImportError, AttributeError) as error:
        raise DeviceError(
            f"onnxruntime is missing or damaged ({error}). Run `pip install --force-reinstall "
            f"onnxruntime`, or for a GPU, in onnxsplit's repository, `{INSTALL_FOR_CUDA}`."
        ) from error
    return module


def brief(error: BaseException) -> str:
    """Return onnxruntime's message on one line, without its codes and C++ signatures."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error)
    )
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    cause = f"{NO_MEMORY}: " if _OUT_OF_MEMORY.search(text) else ""
    return cause + " ".join(text.split())[:400].rstrip(".")


def plain_fields(holder: object) -> SimpleNamespace:
    """Return an object's public attributes, without its methods, in a form that can be pickled."""
    fields = {name: getattr(holder, name) for name in dir(holder) if not name.startswith("_")}
    return SimpleNamespace(**{name: value for name, value in fields.items() if not callable(value)})


def run_options_with(fields: SimpleNamespace) -> Any:
    """Return new RunOptions with the attributes that `plain_fields` took from others.

    Config entries and adapters are not attributes, and so are not copied.
    """
    options = import_ort().RunOptions()
    for name, value in vars(fields).items():
        setattr(options, name, value)
    return options
