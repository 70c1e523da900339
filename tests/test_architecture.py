"""Imports point one way, and the public surface changes only on purpose."""

import ast
import re

import networkx as nx

from .support import ROOT

PACKAGE = ROOT / "onnxsplit"
LOOSE = ["errors", "limits", "progress", "units", "arguments", "runner"]
FOLDERS = [
    *(
        "ort",
        "inputs",
        "folder",
        "model",
        "graph",
        "roles",
        "independence",
        "balance",
        "cuts",
        "probe",
        "rewrite",
    ),
    *("parts", "runtime", "plan", "verify", "export", "report", "api"),
]
ORDER = [*LOOSE, *FOLDERS, "__init__", "cli", "__main__"]
"""From the bottom up. A module imports only from its own place and those before it."""

MODULES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module, node):
    """Yield the package's modules that a statement imports, however it spells them."""
    if isinstance(node, ast.Import):
        paths = [alias.name.split(".") for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        base = ["onnxsplit", *module[: -node.level]] if node.level else []
        base += node.module.split(".") if node.module else []
        paths = [[*base, alias.name] for alias in node.names]
    else:
        return
    for package, *path in paths:
        if package == "onnxsplit":
            candidates = (path, path[:-1], [*path, "__init__"], [*path[:-1], "__init__"])
            yield next(tuple(each) for each in candidates if tuple(each) in MODULES)


def imports():
    return {
        (module, target, node)
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        for target in imported_by(module, node)
    }


def test_every_module_has_a_place_and_imports_only_from_below():
    assert {module[0] for module in MODULES} == set(ORDER) and len(imports()) > 500
    assert not {(a, b) for a, b, _ in imports() if ORDER.index(b[0]) > ORDER.index(a[0])}


def test_no_imports_form_a_cycle():
    graph = nx.DiGraph((a, b) for a, b, _ in imports())
    assert nx.is_directed_acyclic_graph(graph)


def test_the_map_and_the_tests_follow_the_folders():
    page = (ROOT / "docs/architecture.rst").read_text()
    assert re.findall(r"^``(\w+)/`` +[A-Z]", page, re.MULTILINE) == ["cli", *reversed(FOLDERS)]
    assert all(any((ROOT / "tests" / name).glob("test_*.py")) for name in [*FOLDERS, "cli"])


def test_every_module_and_class_says_what_it_is():
    for module, tree in MODULES.items():
        assert ast.get_docstring(tree) or module == ("__main__",), module
        for node in ast.walk(tree):
            assert not isinstance(node, ast.ClassDef) or ast.get_docstring(node), node.name


def test_sessions_are_made_in_one_place():
    makers = {p.name for p in PACKAGE.rglob("*.py") if ".InferenceSession(" in p.read_text()}
    assert makers == {"sessions.py", "runner.py"}  # the runner is copied out, to stand alone


def test_only_one_module_looks_for_the_words_that_tensors_are_named_with():
    words = re.compile(r"mask|past|present|position|encoder|cross|seq|input_ids|logits|batch")
    searches = {"search", "match", "fullmatch", "compile", "startswith", "endswith", "replace"}

    def sought(node):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
            return (
                [node.left] if re.search("name|label|lower", ast.unparse(node.comparators)) else []
            )
        is_a_search = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in searches
        return node.args[:1] if is_a_search else []

    assert {("roles", "names")} == {
        module
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        for each in sought(node)
        for text in ast.walk(each)
        if isinstance(text, ast.Constant) and words.search(str(text.value))
    }
