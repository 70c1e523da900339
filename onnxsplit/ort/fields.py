"""Copying onnxruntime's objects by their attributes, since they cannot be pickled or copied."""

from types import SimpleNamespace
from typing import Any

from .library import import_ort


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
