"""Asking onnxruntime for types, since it knows operators that onnx does not."""

from collections.abc import Sequence
from contextlib import closing

from ..errors import DeviceError, RunError
from ..graph.value_type import ValueType, parse_type, value_type
from ..model.model import Model
from ..model.write import encode_mapped
from ..ort.devices import CPU
from ..ort.feeds import Feeds
from ..ort.sessions import Settings
from ..ort.stage import Stage
from ..ort.values import shape_of
from ..progress import note


def ort_types(
    custom_ops: Sequence[str], model: Model, feeds: Feeds | None
) -> list[ValueType | None]:
    """Return the types and ranks of a model's untyped outputs or, with `feeds`, their shapes.

    The list is empty if onnxruntime cannot load or run the model.
    """
    settings = Settings(exact=True, threads=1, custom_ops=custom_ops)
    try:
        with closing(Stage(encode_mapped(model), "a node", CPU, settings)) as stage:
            ports, made = stage.outputs, stage.run(feeds) if feeds else {}
    except (RunError, DeviceError) as error:
        note(f"onnxruntime cannot add types: {error}")
        return []
    found = []
    for port in ports:
        typed = value_type(parse_type(port.type))
        if typed and port.name in made:
            typed = typed._replace(dims=shape_of(made[port.name]))
        elif typed and typed.element and port.shape:  # [] is a scalar and an unknown rank alike
            typed = typed._replace(dims=(None,) * len(port.shape))
        found.append(typed)
    return found
