"""The methods of `InferenceSession` that only read, answered for a whole pipeline."""

from typing import Any

from ..ort.devices import CPU_PROVIDER
from ..ort.ports import Port
from ..runtime.engine import Engine


class SessionFacts:
    """The base of `Pipeline`, which answers from the manifest or else from the stages' sessions."""

    _engine: Engine

    def get_inputs(self) -> list[Port]:
        """List the model's inputs, without the weights that a feed may override."""
        return [port for port in self._engine.manifest.inputs if not port.is_a_weight]

    def get_overridable_initializers(self) -> list[Port]:
        """List the weights that a feed may override."""
        return [port for port in self._engine.manifest.inputs if port.is_a_weight]

    def get_outputs(self) -> list[Port]:
        """List the model's outputs."""
        return list(self._engine.manifest.outputs)

    def get_modelmeta(self) -> Any:
        """Read the model's metadata.

        Returns:
            onnxruntime's ``ModelMetadata``, as the first part holds it.
        """
        return self._ask(0, "get_modelmeta")

    def get_providers(self) -> list[str]:
        """List the execution providers of all stages.

        Returns:
            Their names, with the CPU's last.
        """
        found = dict.fromkeys(name for names in self._ask_all("get_providers") for name in names)
        return sorted(found, key=lambda name: name == CPU_PROVIDER)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Read the options of the execution providers.

        Returns:
            Each provider's options by its name, as the first stage that uses it has them.
        """
        stages = reversed(self._ask_all("get_provider_options"))
        return {name: options for providers in stages for name, options in providers.items()}

    def get_session_options(self) -> Any:
        """Read the session options.

        Returns:
            The first stage's ``SessionOptions``.
        """
        return self._ask(0, "get_session_options")

    def get_profiling_start_time_ns(self) -> int:
        """Tell when profiling began.

        Returns:
            The earliest time among the stages, in nanoseconds.
        """
        return int(min(self._ask_all("get_profiling_start_time_ns")))

    def end_profiling(self) -> list[str]:
        """End the profiling that `session_options` turned on.

        Returns:
            The path of each stage's profile, on that stage's machine.
        """
        return self._ask_all("end_profiling")

    def get_tuning_results(self) -> list[Any]:
        """Read the results of onnxruntime's tunable operators.

        Returns:
            Those of all stages, in one list.
        """
        return [each for results in self._ask_all("get_tuning_results") for each in results]

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """Tell which provider was given which nodes.

        Returns:
            The assigned subgraphs of all stages, in one list.

        Raises:
            RunError: The pipeline is closed, or runs on Ray.
        """
        stages = self._ask_all("get_provider_graph_assignment_info")
        return [subgraph for subgraphs in stages for subgraph in subgraphs]

    def get_input_memory_infos(self) -> list[Any]:
        """Tell in which memory the inputs are wanted.

        Returns:
            For each input, the ``OrtMemoryInfo`` of the first stage that reads it.

        Raises:
            RunError: The pipeline is closed, or runs on Ray.
        """
        return self._by_port(self.get_inputs(), "get_inputs", "get_input_memory_infos")

    def get_input_epdevices(self) -> list[Any]:
        """Tell on which devices the inputs are wanted.

        Returns:
            For each input, the ``OrtEpDevice`` of the first stage that reads it.

        Raises:
            RunError: The pipeline is closed, or runs on Ray.
        """
        return self._by_port(self.get_inputs(), "get_inputs", "get_input_epdevices")

    def get_output_memory_infos(self) -> list[Any]:
        """Tell in which memory the outputs are made.

        Returns:
            For each output, the ``OrtMemoryInfo`` of the first stage that gives it.

        Raises:
            RunError: The pipeline is closed, or runs on Ray.
        """
        return self._by_port(self.get_outputs(), "get_outputs", "get_output_memory_infos")

    def _by_port(self, ports: list[Port], listing: str, method: str) -> list[Any]:
        """Return what `method` gives for each port, at the first stage that has that port.

        `listing` is the session's method that lists the ports in the order of those answers.
        """
        found: dict[str, Any] = {}
        for listed, answers in zip(self._ask_all(listing), self._ask_all(method), strict=True):
            found = dict(zip((port.name for port in listed), answers, strict=False)) | found
        return [found[port.name] for port in ports]

    def _ask(self, index: int, method: str) -> Any:
        with self._engine.scheduler.call():
            return self._engine.chain.stages[index].ask(method)

    def _ask_all(self, method: str) -> list[Any]:
        return [self._ask(index, method) for index in range(len(self._engine.manifest.parts))]
