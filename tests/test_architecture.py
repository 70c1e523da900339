"""Imports point one way, and the public surface changes only on purpose."""

import ast
from pathlib import Path

import networkx as nx

import onnxsplit

PACKAGE = Path(onnxsplit.__file__).parent
UNKNOWN_TO = {
    "model": {"graph", "rewrite", "probe", "plan", "parts", "runtime", "devices"},
    "graph": {"rewrite", "probe", "plan", "parts", "runtime", "devices"},
    "rewrite": {"probe", "plan", "parts", "runtime", "devices"},
    "probe": {"plan", "parts", "runtime"},
    "plan": {"rewrite", "probe", "parts", "runtime", "devices"},
    "parts": {"plan", "runtime"},
    "runtime": {"model", "graph", "rewrite", "plan"},
    "report": {"model", "graph", "parts", "runtime"},
}


def imports():
    graph = nx.DiGraph()
    for path in PACKAGE.rglob("*.py"):
        module = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level and node.module:
                graph.add_edge(module, (*module[: -node.level], *node.module.split(".")))
    return graph


def test_imports_point_one_way():
    graph = imports()
    assert len(graph) > 50 and nx.is_directed_acyclic_graph(graph)
    assert not [(a, b) for a, b in graph.edges if b[0] in UNKNOWN_TO.get(a[0], ())]


def test_sessions_are_made_in_one_place():
    makers = {p.name for p in PACKAGE.rglob("*.py") if ".InferenceSession(" in p.read_text()}
    assert makers == {"devices.py", "runner.py"}  # the runner is copied out, to stand alone


def test_every_public_name_is_there_and_documented():
    manual = (Path(__file__).parent.parent / "docs/python.rst").read_text()
    for name in onnxsplit.__all__:
        assert getattr(onnxsplit, name).__doc__ and f"``{name}" in manual
