"""Types from onnxruntime, which knows operators that onnx does not."""

from collections.abc import Sequence

from ..errors import DeviceError, RunError
from ..graph.value_type import ValueType, parse_type, value_type
from ..model.model import Model
from ..model.write import encode_mapped
from ..ort.devices import CPU
from ..ort.sessions import Settings, open_session
from ..progress import note


def ort_types(custom_ops: Sequence[str], model: Model) -> list[ValueType | None]:
    """Load a model whose outputs are untyped, without running it, and return their types."""
    settings = Settings(exact=True, threads=1, custom_ops=custom_ops)
    try:
        session = open_session(encode_mapped(model), CPU, settings)
    except (RunError, DeviceError) as error:
        note(f"onnxruntime cannot add types: {error}")
        return []
    found = []
    for output in session.get_outputs():
        typed = value_type(parse_type(output.type))
        if typed and typed.element and output.shape:  # [] is a scalar and an unknown rank alike
            typed = typed._replace(dims=(None,) * len(output.shape))
        found.append(typed)
    return found
