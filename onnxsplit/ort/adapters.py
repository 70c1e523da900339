"""Reading the LoRA adapters that a RunOptions activates, so that they can be fed as inputs.

onnxruntime ignores adapters in a run with IOBinding, and a part refuses another's weights.
"""

from collections.abc import Sequence
from typing import Any

from ..errors import RunError
from .devices import Device
from .library import brief
from .ports import Port, element_of
from .sessions import InMemoryModel, Settings, open_session
from .values import Values, to_host

_NO_ADAPTERS_SHAPE = [0, 7, 0]


class AdapterReader:
    """A session that reads out the weights of active adapters, without copying them.

    Its model has no nodes, and returns its overridable weights. One that no adapter overrides keeps
    a default of the unlikely shape `_NO_ADAPTERS_SHAPE`.
    """

    def __init__(self, inputs: Sequence[Port], device: Device) -> None:
        """`device` must be one that the run options are meant for, as they may name its arena."""
        from onnx import TensorProto, helper  # slow to import, and needed only with run options

        weights = [port for port in inputs if port.is_a_weight] or [Port("none", "", None)]
        self._names = [port.name for port in weights]
        spelled = [(element_of(port.type) or "float").upper() for port in weights]
        elements = map(TensorProto.DataType.Value, spelled)
        defaults = [
            TensorProto(name=name, data_type=element, dims=_NO_ADAPTERS_SHAPE)
            for name, element in zip(self._names, elements, strict=True)
        ]
        ports = [helper.make_tensor_value_info(d.name, d.data_type, None) for d in defaults]
        graph = helper.make_graph([], "adapters", ports, ports, defaults)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        encoded = InMemoryModel(model.SerializeToString(), None)
        self._session = open_session(encoded, device, Settings(threads=1))

    def weights(self, options: Any) -> Values:
        """Return the weights of the adapters that some RunOptions activate, by input name.

        The arrays are the adapters' own memory, and last only as long as the adapters do.
        """
        if options.terminate:  # the first stage will report this
            return {}
        try:
            values = self._session.run_with_ort_values(self._names, {}, options)
        except Exception as error:
            raise RunError(f"the run options do not fit the model: {brief(error)}") from error
        found = zip(self._names, values, strict=True)
        return {name: to_host(each) for name, each in found if each.shape() != _NO_ADAPTERS_SHAPE}
