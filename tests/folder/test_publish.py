"""Nothing is lost: the output appears whole or not at all."""

import errno
import shutil
import signal
import sys
from pathlib import Path

import pytest

from onnxsplit import InputError, split_to_folder, verify_folder
from onnxsplit.folder.publish import Destination

from ..support import part_files, python, snapshot

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

SIGNAL_AT_A_STEP = """
import os, sys
from onnxsplit.cli.main import main
import onnxsplit.api.split

number, left = int(sys.argv[1]), int(sys.argv[2])

def count_down(event, arguments):
    global left
    writes = event == "open" and isinstance(arguments[1], str) and "w" in arguments[1]
    if (writes or event == "os.rename") and "onnxsplit-work" in str(arguments):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), number)

sys.addaudithook(count_down)
sys.exit(main(sys.argv[3:]))
"""


def test_an_earlier_output_needs_force(refused, chain, parts):
    assert "--force" in refused(chain, "-n", 2, "-o", parts)


@pytest.mark.parametrize("with_notes", [False, True])
def test_force_leaves_no_stale_part_and_keeps_the_users_files(chain, parts, with_notes):
    notes = {"notes.txt": b"mine", "part-07.onnx.bak": b"mine too"} if with_notes else {}
    for name, content in notes.items():
        (parts / name).write_bytes(content)
    result = split_to_folder(chain, parts, 2, force=True)
    assert set(snapshot(parts)) == {"part-00.onnx", "part-01.onnx", "manifest.json", *notes}
    assert notes.items() <= snapshot(parts).items() and result.verification.passed
    assert {path.name for path in parts.parent.iterdir()} == {"source", "parts"}


def test_the_sources_own_folder_can_take_the_parts(awkward):
    path = awkward("external_one_file")
    before = snapshot(path.parent)
    for n_parts in (3, 2):
        split_to_folder(path, path.parent, n_parts, force=True)
    assert before.items() <= snapshot(path.parent).items()
    assert verify_folder(path.parent).passed and len(part_files(path.parent)) == 2


def test_a_part_is_not_replaced_by_its_own_split(refused, parts):
    assert "is being read" in refused(parts / "part-00.onnx", "-n", 2, "-o", parts, "--force")


@pytest.mark.parametrize("name", ["part-00.onnx", "manifest.json"])
def test_force_replaces_no_file_that_onnxsplit_did_not_write(refused, chain, name):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    assert "replaced" in refused(chain, "-n", 2, "-o", "out", "--force")


def test_a_report_is_not_written_over_the_model(refused, chain):
    assert "would destroy it" in refused(chain, "-n", 2, "--report", chain)


def test_free_space_is_checked_first(chain, parts, monkeypatch):
    before, usage = snapshot(parts), shutil.disk_usage(parts)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(InputError, match=r"its disk has 1\.00 kB free"):
        split_to_folder(chain, parts, 2, force=True)
    assert snapshot(parts) == before


@posix_only
def test_a_write_that_fails_keeps_the_earlier_output(chain, parts):
    def cap():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    before = snapshot(parts.parent)
    result = python("-Bm", "onnxsplit", chain, "-n", 2, "-o", parts, "--force", preexec_fn=cap)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert snapshot(parts.parent) == before


def signalled(number, step, chain, parts):
    arguments = [chain, "-n", 2, "-o", parts, "--force", "--no-verify"]
    return python("-c", SIGNAL_AT_A_STEP, int(number), step, *arguments)


@posix_only
@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_run_that_is_stopped_keeps_the_earlier_output(chain, parts, name, step):
    before, number = snapshot(parts), getattr(signal, name)
    result = signalled(number, step, chain, parts)
    assert result.returncode == (130 if name == "SIGINT" else -number)
    assert snapshot(parts) == before and "Traceback" not in result.stderr
    assert split_to_folder(chain, parts, 3, force=True).verification.passed
    assert {path.name for path in parts.parent.iterdir()} == {"source", "parts"}


@posix_only
@pytest.mark.parametrize("step", [8, 13])
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_swap_among_the_users_files_is_undone_if_cut_short(chain, parts, name, step):
    (parts / "notes.txt").write_text("mine")
    before = snapshot(parts)
    assert signalled(getattr(signal, name), step, chain, parts).returncode != 0
    assert (parts / "manifest.json").exists() == (name == "SIGINT")
    with pytest.raises(InputError, match="force=True"):
        split_to_folder(chain, parts, 3)
    assert snapshot(parts) == before


@posix_only
def test_a_file_system_without_locks_is_written_to(chain, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    destination = Destination(tmp_path / "first/out", "folder", False)
    with destination.staged(["a"], 1) as first, destination.staged(["a"], 1) as second:
        assert first != second and first.is_dir()
    split_to_folder(chain, tmp_path / "second/out", 2)
    assert [path.name for path in (tmp_path / "second").iterdir()] == ["out"]


def test_a_second_run_does_not_disturb_the_first(chain, tmp_path):
    with Destination(tmp_path / "out", "folder", False).staged(["a"], 1) as staging:
        (staging / "a").write_text("the first run's")
        second = python("-m", "onnxsplit", chain, "-n", 2, "-o", tmp_path / "out")
        assert second.returncode == 2 and "another onnxsplit is writing" in second.stderr
    assert snapshot(tmp_path / "out") == {"a": b"the first run's"}


def test_a_folder_below_a_file_is_refused_before_the_work(refused, chain):
    assert f"{chain.name}' is not a folder" in refused(chain, "-n", 2, "-o", chain / "parts")
