"""The manual's markup is sound, its links lead somewhere, and its examples run."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from docutils import core, nodes

from onnxsplit import demo_model
from onnxsplit.cli.main import main

from .support import ROOT, assert_same, feeds_of, run_model, saved

README = ROOT / "README.rst"
PAGES = [README, *sorted((ROOT / "docs").glob("*.rst"))]


def tree(page):
    settings = {"halt_level": 2, "report_level": 5}
    return core.publish_doctree(page.read_text(encoding="utf-8"), settings_overrides=settings)


def blocks(page, language):
    found = tree(page).findall(nodes.literal_block)
    return [block.astext() for block in found if language in block["classes"]]


def shell(script):
    """Run lines of the manual in the current folder, as a user would in a clone."""
    if not Path("scripts").exists():
        os.symlink(ROOT / "scripts", "scripts")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def follow(page):
    """Run a page's commands and programs in order, and give what they printed."""
    printed = []
    for block in tree(page).findall(nodes.literal_block):
        if "sh" in block["classes"]:
            printed.append(shell(block.astext()))
        elif "python" in block["classes"]:
            printed.append(shell(f"python -c {shlex.quote(block.astext())}"))
    return "".join(printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_python_examples_run(page, tmp_path, monkeypatch):
    links = [link.get("refuri", "") for link in tree(page).findall(nodes.reference)]
    links += [image["uri"] for image in tree(page).findall(nodes.image)]
    assert all((page.parent / link.partition("#")[0]).exists() for link in links)
    monkeypatch.chdir(tmp_path)
    saved(demo_model(), "model.onnx")
    if page.stem not in ("deploy", "quantise"):  # which need more: see end_to_end/
        exec("\n".join(blocks(page, "python")), {})


def test_the_readme_shows_what_the_demo_prints(cli):
    """The rounding error, and the last line, which is about CUDA, depend on the machine."""
    shown, printed = (
        re.sub(r"within .*|(?<=sessions, )bit-identical", "", text).splitlines()
        for text in (blocks(README, "text")[0], cli("demo")[1])
    )
    assert shown[:-1] == printed[: len(shown) - 1]


def test_the_readmes_commands_run(cli):
    saved(demo_model(), "model.onnx")
    lines = [line for block in blocks(README, "sh") for line in block.splitlines()]
    own = [line for line in lines if line.startswith("onnxsplit") and " model." in line]
    commands = [shlex.split(line, comments=True) for line in own]
    assert len(commands) > 4
    for command in commands:
        assert cli(*command[1:])[0] == 0, command
    assert Path("plan.html").exists()


@pytest.mark.parametrize(
    "command", ["", "demo", "inspect", "verify", "export", "run", "compare", "bench", "merge"]
)
def test_every_option_is_in_the_manual(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    manual = (ROOT / "docs/command-line.rst").read_text(encoding="utf-8")
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    assert options and not {option for option in options if option not in manual}


def test_the_manuals_own_loop_runs_parts(awkward, cli):
    path, example = awkward("unet_skips"), {}
    cli(path, "-n", 3, "-o", "out")
    exec(blocks(ROOT / "docs/manifest.rst", "python")[0], example)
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
