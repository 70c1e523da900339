"""A long call says what it does: in the log, and on stderr if it is asked to."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import onnxsplit

from ..models.decoder import tiny_decoder
from ..support import feeds_of

LONG_CALLS = {
    "plan_split": lambda model, parts: (model, 2),
    "split_onnx": lambda model, parts: (model, 2),
    "split_to_folder": lambda model, parts: (model, "new", 2),
    "inspect_model": lambda model, parts: (model,),
    "verify_folder": lambda model, parts: (parts,),
    "export_folder": lambda model, parts: (parts, "new", [0]),
    "merge_folder": lambda model, parts: (parts, "new/whole.onnx"),
    "run_folder": lambda model, parts: (parts, feeds_of(model)),
    "compare_folders": lambda model, parts: (parts, parts),
    "bench_folder": lambda model, parts: (parts,),
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_a_call_is_silent_unless_it_is_asked_for_progress(name, chain, parts, cli, capsys):
    call, arguments = getattr(onnxsplit, name), LONG_CALLS[name](chain, parts)
    quick = {"seconds": 0} if name == "bench_folder" else {}
    call(*arguments, **quick)
    assert tuple(capsys.readouterr()) == ("", "")
    shutil.rmtree("new", ignore_errors=True)
    call(*arguments, **quick, progress=True)
    out, error = capsys.readouterr()
    assert not out and error.strip() and "\n" not in error


def test_writing_has_a_bar(chain, tmp_path, capsys):
    onnxsplit.split_to_folder(chain, tmp_path / "out", 2, progress=True)
    assert "write:   0%|" in capsys.readouterr().err


def test_phases_and_choices_are_logged(chain, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "onnxsplit"):
        onnxsplit.split_to_folder(chain, tmp_path / "out", cut_points=["tanh_3"], strip=True)
    assert {(each.name, each.levelname) for each in caplog.records} == {("onnxsplit", "INFO")}
    expected = ["read...", "kept a rewrite: strip saved 0 B", "chose 2 parts, cut at 'tanh_3'"]
    expected += ["write...", "run the parts on cpu..."]
    places = [caplog.messages.index(message) for message in expected]
    assert places == sorted(places)


def test_a_fallback_is_logged(tmp_path, caplog):
    onnxsplit.split_to_folder(tiny_decoder(), tmp_path / "out", 2, verify=False)
    with (
        caplog.at_level(logging.INFO, "onnxsplit"),
        onnxsplit.Pipeline(tmp_path / "out") as pipe,
        pipe.sequence(chunk=2) as sequence,
    ):
        sequence.run(["present_0"], {"input_ids": [[1, 2, 3, 4, 5]]})
    assert "has no proof of chunks" in caplog.text and "opened on cpu" in caplog.text


def test_verbose_prints_the_log_and_leaves_the_logger_as_it_was(cli, chain):
    logger = logging.getLogger("onnxsplit")
    assert "chose 2 parts" in cli(chain, "-n", 2, "-v")[2]
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)
    assert cli(chain, "-n", 2, "--force")[2] == "" and Path("plain_chain.parts").exists()


def test_a_split_goes_on_when_the_reader_of_its_log_has_gone(chain, tmp_path):
    command = [sys.executable, "-m", "onnxsplit", chain, "-n", "2", "-o", tmp_path / "out", "-v"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert process.returncode == 0 and (tmp_path / "out/manifest.json").exists()


def test_bars_leave_nothing_behind_in_each_other_or_in_the_log(chain, capsys, caplog):
    def on_screen(line):
        """Give each state of a line whose carriage returns write over it."""
        shown = ""
        for text in line.split("\r"):
            shown = text + shown[len(text) :]
            yield shown.strip()

    logger, handler = logging.getLogger("onnxsplit"), logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    try:
        with caplog.at_level(logging.INFO, "onnxsplit"):
            onnxsplit.plan_split(chain, 2, progress=True)
    finally:
        logger.removeHandler(handler)
    states = {state for line in capsys.readouterr().err.split("\n") for state in on_screen(line)}
    assert "find roles..." in states and states <= {"", *caplog.messages}
