"""Imports point one way, and the public surface changes only on purpose."""

import ast
import re

import networkx as nx

from .support import ROOT

PACKAGE = ROOT / "onnxsplit"
LOOSE = ["errors", "progress", "units", "arguments", "standalone"]
SHARED = [
    "ort",
    "inputs",
    "folder",
    "model/files",
    "model/graph",
    "model/roles",
    "model/independence",
]
SPLIT = [f"split/{name}" for name in ("balance", "cuts", "probe", "rewrite", "parts", "plan")]
FOLDERS = [*SHARED, *SPLIT, "run", "verify", "export", "report", "api"]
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


def place_of(module):
    return ORDER.index("/".join(module[:2]) if module[0] in ("model", "split") else module[0])


def test_every_module_imports_only_from_below():
    assert len(imports()) > 500
    assert not {(a, b) for a, b, _ in imports() if place_of(b) > place_of(a)}


def test_neither_wing_imports_the_other():
    assert not {(a, b) for a, b, _ in imports() if {a[0], b[0]} == {"split", "run"}}


def test_the_wing_that_runs_knows_nothing_of_onnx():
    graph = nx.DiGraph((a, b) for a, b, _ in imports())
    needed = set().union(*(nx.descendants(graph, each) for each in graph if each[0] == "run"))
    assert ("ort", "stage") in needed and "model" not in {module[0] for module in needed}


def test_no_two_modules_share_a_name():
    names = [module[-1] for module in MODULES if module[-1] != "__init__"]
    assert len(names) == len(set(names))


def test_no_imports_form_a_cycle():
    graph = nx.DiGraph((a, b) for a, b, _ in imports())
    assert nx.is_directed_acyclic_graph(graph)


def test_the_map_and_the_tests_follow_the_folders():
    page = (ROOT / "docs/architecture.rst").read_text()
    assert re.findall(r"^``([\w/]+)/`` +[A-Z]", page, re.MULTILINE) == ["cli", *reversed(FOLDERS)]
    tests = (ROOT / "tests" / name.rpartition("/")[2] for name in [*FOLDERS, "cli"])
    assert all(any(folder.glob("test_*.py")) for folder in tests)


def test_every_module_and_class_says_what_it_is():
    for module, tree in MODULES.items():
        assert ast.get_docstring(tree) or module == ("__main__",), module
        for node in ast.walk(tree):
            assert not isinstance(node, ast.ClassDef) or ast.get_docstring(node), node.name


def test_sessions_are_made_in_one_place():
    makers = {p.name for p in PACKAGE.rglob("*.py") if ".InferenceSession(" in p.read_text()}
    assert makers == {"sessions.py", "standalone.py"}  # the runner is copied out, to stand alone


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

    assert {("model", "roles", "names")} == {
        module
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        for each in sought(node)
        for text in ast.walk(each)
        if isinstance(text, ast.Constant) and words.search(str(text.value))
    }
