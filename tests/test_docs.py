"""The manual's examples run, and show what they print. `.ci/run docs` checks its markup."""

import contextlib
import doctest
import io
import json
import logging
import os
import re
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import onnxruntime
import pytest

import onnxsplit
from onnxsplit.cli.parser import _COMMANDS

from .support import ROOT, assert_same, feeds_of, run_model, saved

README, DOCS = ROOT / "README.rst", ROOT / "docs"
NEED_DOWNLOADS = {"tutorial", "quantise", "serve-several-users", "deploy", "diffusion"}
"""The pages that tests/end_to_end runs instead."""


def all_blocks(page):
    """Give the language and the text of each code block."""
    found = re.findall(r"^\.\. code:: (\w+)\n((?:\n|    .*\n)+)", page.read_text("utf-8"), re.M)
    return [(language, textwrap.dedent(text).strip("\n")) for language, text in found]


def blocks(page, language):
    return [text for each, text in all_blocks(page) if each == language]


def shell(script):
    """Run lines of the manual in the current folder."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def follow(page):
    """Run a page's commands and programs in order, and give what they printed."""
    names = {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for language, text in all_blocks(page):
            if language == "sh" and "-m venv" not in text:  # CI itself runs the set-up commands
                printed.write(shell(text))
            elif language == "python":
                exec(text, names)
    return printed.getvalue()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.stem == "faster"))  # which times things
        for page in (README, *sorted(DOCS.glob("*.rst")))
        if page.stem not in NEED_DOWNLOADS and (blocks(page, "sh") or blocks(page, "python"))
    ],
    ids=lambda page: page.stem,
)
def test_a_page_runs_as_written(page, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.NOTSET, "onnxsplit")  # and back, after a page has changed it
    saved(onnxsplit.demo_model(), "model.onnx")
    printed = follow(page)
    assert ("\nVERIFIED\n" in printed) == bool(blocks(page, "sh"))


def test_the_readme_starts_with_the_four_ways_in_and_its_links_lead_to_files():
    text = README.read_text("utf-8")
    first_screen = "\n".join(text.splitlines()[:20])
    for way in ("onnxsplit model.onnx -n 4", "load(", "split_onnx(", "onnxsplit-export-shards"):
        assert way in first_screen
    links = re.findall(r"<([^>]+)>`_|image:: (.+)", text)
    assert links and all((ROOT / "".join(link)).is_file() for link in links)


def test_the_readme_shows_what_the_demo_prints(cli):
    """The rounding error, and the last line, which is about CUDA, depend on the machine."""
    shown, printed = (
        re.sub(r"within .*|(?<=sessions, )bit-identical", "", text).splitlines()
        for text in (blocks(README, "text")[0], cli("demo")[1])
    )
    assert shown[:-1] == printed[: len(shown) - 1]


def test_the_references_have_every_command_and_every_public_name():
    commands = re.findall(r"command-help:: (.+)", (DOCS / "command-line.rst").read_text("utf-8"))
    assert set(commands) == {"split", *_COMMANDS}
    names = re.findall(r"^\.\. auto\w+:: (\w+)", (DOCS / "python.rst").read_text("utf-8"), re.M)
    assert sorted(names) == sorted(onnxsplit.__all__)


def test_the_manual_names_just_the_methods_of_a_session_that_a_pipeline_lacks():
    page = (DOCS / "devices.rst").read_text("utf-8")
    listing = page[page.index("lacks") : page.index("Optimum")]
    session = {name for name in dir(onnxruntime.InferenceSession) if not name.startswith("_")}
    assert session & set(re.findall(r"``(\w+)``", listing)) == session - {*dir(onnxsplit.Pipeline)}


def test_the_files_that_a_contributor_is_sent_to_exist():
    named = re.findall(r"``([\w.]+/[\w./]*)``", (ROOT / "CONTRIBUTING.rst").read_text("utf-8"))
    homes = ROOT, ROOT / "onnxsplit", ROOT / "tests"
    assert named and [n for n in named if not any((home / n).exists() for home in homes)] == []


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"^[\d.]+$", (ROOT / "CHANGELOG.rst").read_text("utf-8"), re.M)
    assert versions[0] == onnxsplit.__version__


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_outputs_and_no_path(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert outputs and not any(output["output_type"] == "error" for output in outputs)
    assert not re.search(r"[\s'\"]/(home|root|tmp|Users|var)/|site-packages", json.dumps(outputs))


def test_the_manuals_own_loop_runs_parts(awkward, cli):
    path, example = awkward("unet_skips"), {}
    cli(path, "-n", 3, "-o", "out")
    exec(blocks(DOCS / "manifest.rst", "python")[0], example)
    assert_same(run_model(path, feeds_of(path)), example["run_parts"]("out", feeds_of(path)), 1e-5)


def test_the_examples_in_docstrings_run(tmp_path, monkeypatch):
    files = [path for path in (ROOT / "onnxsplit").rglob("*.py") if ">>> " in path.read_text()]
    assert files
    for path in files:
        module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        (folder := tmp_path / module.__name__).mkdir()
        monkeypatch.chdir(folder)
        failed, attempted = doctest.testmod(module)
        assert attempted and not failed
