"""The public names: each can be imported, and has the docstring that its reference needs."""

import ast
import dataclasses
import inspect
import re
import typing

import pytest

import onnxsplit
from onnxsplit.split.plan.goal import Options

from ..support import ROOT

PUBLIC = {name: getattr(onnxsplit, name) for name in onnxsplit.__all__}
CLASSES = {name: each for name, each in PUBLIC.items() if inspect.isclass(each)}
FUNCTIONS = {name: each for name, each in PUBLIC.items() if inspect.isfunction(each)}
CONSTRUCTED = {name: PUBLIC[name] for name in ("OnnxSplitting", "Pipeline")}
METHODS = {
    f"{name}.{method}": function
    for name, each in CLASSES.items()
    if name not in ("Role", "Roles")  # of which only the fields are public
    for method, function in inspect.getmembers(each, inspect.isfunction)
    if not method.startswith("_")
}
CALLS = FUNCTIONS | CONSTRUCTED | METHODS


def section(documented, heading):
    found = re.search(rf"^{heading}:\n((?: .*\n?)+)", inspect.getdoc(documented), re.MULTILINE)
    return found[1] if found else ""


def names_in(documented, heading):
    return set(re.findall(r"^    \**(\w+):", section(documented, heading), re.MULTILINE))


def fields_of(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "_fields", [])


@pytest.mark.parametrize("name", CALLS)
def test_a_call_documents_its_arguments_and_its_errors(name):
    call = CALLS[name]
    signature = inspect.signature(call)
    arguments = signature.parameters.keys() - {"self"}
    if name in ("split_to_folder", "split_onnx"):  # which refer to `plan_split` for the rest
        arguments -= {*Options.__annotations__, "bare"}
    if name == "load":  # which refers to `Pipeline`
        arguments -= inspect.signature(onnxsplit.Pipeline).parameters.keys() - names_in(
            call, "Args"
        )
    assert inspect.getdoc(call).partition("\n")[0].endswith(".")
    assert names_in(call, "Args") == arguments
    if arguments and ".to_" not in name:
        errors = names_in(call, "Raises")
        assert errors and errors <= CLASSES.keys()


@pytest.mark.parametrize("name", [name for name, each in CLASSES.items() if fields_of(each)])
def test_a_result_documents_its_fields(name):
    assert names_in(CLASSES[name], "Attributes") == set(fields_of(CLASSES[name]))


def test_every_type_that_a_public_call_returns_can_be_imported():
    def classes_in(hint):
        return {hint}.union(*map(classes_in, typing.get_args(hint))) - {Ellipsis}

    hints = [inspect.signature(call).return_annotation for call in CALLS.values()]
    for each in filter(fields_of, CLASSES.values()):
        hints += [hint for name, hint in typing.get_type_hints(each).items() if name != "outline"]
    found = set().union(*map(classes_in, hints))
    ours = {each for each in found if getattr(each, "__module__", "").startswith("onnxsplit")}
    assert onnxsplit.PlannedCut in ours and ours <= set(CLASSES.values())


@pytest.mark.parametrize("name", ["split_to_folder", "split_onnx"])
def test_the_planning_options_have_the_same_types_and_defaults_everywhere(name):
    ours, plans = (inspect.signature(PUBLIC[each]).parameters for each in (name, "plan_split"))
    for option, annotation in Options.__annotations__.items():
        assert ours[option] == plans[option] and ours[option].annotation == annotation


def test_the_example_scripts_import_only_public_names():
    for script in ("export_gpu_shards.py", "generate_text.py", "serve_chat.py"):
        text = (ROOT / "scripts" / script).read_text()
        used = set(re.findall(r"\bonnxsplit\.(\w+)", text))
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module == "onnxsplit":
                used.update(alias.name for alias in node.names)
        assert used and used <= PUBLIC.keys()
