"""Copying onnxruntime's objects by their attributes, since they cannot be pickled or copied."""

from types import SimpleNamespace
from typing import Any

from .library import import_ort


def plain_fields(holder: object) -> SimpleNamespace:
    fields = {name: getattr(holder, name) for name in dir(holder) if not name.startswith("_")}
    return SimpleNamespace(**{name: value for name, value in fields.items() if not callable(value)})


def run_options_with(fields: SimpleNamespace) -> Any:
    """Return new RunOptions. Config entries and adapters are no attributes, and stay behind."""
    options = import_ort().RunOptions()
    for name, value in vars(fields).items():
        setattr(options, name, value)
    return options
