"""`run_folder` and `onnxsplit run`: many samples, one part at a time, and each part's feeds."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from onnxsplit import InputError, Pipeline, RunError, export_folder, run_folder, split_to_folder
from onnxsplit.ort.stage import Stage

from ..export.test_gpus import runner
from ..models.decoder import fused_decoder, step_feeds
from ..support import (
    assert_same,
    feeds_of,
    normal,
    parse,
    part_files,
    run_model,
    run_parts,
    session,
    snapshot,
)

NAMES = ["a", "b.1", "c d"]


@pytest.fixture
def samples(tmp_path):
    folder = tmp_path / "samples"
    folder.mkdir()
    for rows, name in enumerate(NAMES, 1):
        np.savez(folder / f"{name}.npz", x=normal(rows, 32, seed=rows))
    (folder / "._a.npz").write_text("what macOS adds")
    (folder / "labels.txt").write_text("no sample")
    return folder


def loaded(path):
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.mark.parametrize("relay", [False, True])
def test_a_pipeline_gives_boundary_tensors(awkward, tmp_path, relay):
    path, out = awkward("shared_mask"), tmp_path / "out"
    plan = split_to_folder(path, out, 3, relay=relay, verify=False).plan
    names, feeds = [*plan.boundaries[0], "y", plan.boundaries[1][0]], feeds_of(path)
    expected = [run_parts(out, feeds)[name] for name in names]
    with Pipeline(out) as pipe:
        assert_same(expected, pipe.run(names, feeds), 1e-5)
        with pytest.raises(InputError, match="no boundary has it"):
            pipe.run(["x_"], feeds)
    with Pipeline(out, micro_batch=1) as pipe, pytest.warns(RuntimeWarning, match="boundary"):
        assert_same(expected, pipe.run(names, feeds), 1e-5)


def test_a_sequence_gives_boundary_tensors(tmp_path):
    split_to_folder(fused_decoder(), tmp_path / "out", cut_points=["h1"])
    with Pipeline(tmp_path / "out") as pipe:
        feeds = step_feeds(pipe, [3, 5, 7, 9], 0)
        (whole,) = pipe.sequence().run(["h1"], feeds)
        with pytest.warns(RuntimeWarning, match="boundary"):
            assert_same([whole], pipe.sequence(chunk=2).run(["h1"], feeds))
    assert whole.shape[:2] == (1, 4)


@pytest.mark.filterwarnings("ignore:a batch runs whole")
@pytest.mark.parametrize("flags", [[], ["--micro-batch", 1]])
def test_a_folder_of_samples_gives_outputs_and_each_parts_feeds(cli, chain, parts, samples, flags):
    line = ["run", parts, "--inputs", samples, "-o", "new/y", "--boundaries", "fed", *flags]
    for _ in range(2):  # the second replaces the first
        assert cli(*line)[1].startswith("Wrote 15 files")
    assert sorted(snapshot("new/y")) == [f"{name}.npz" for name in NAMES]
    assert sorted(path.name for path in Path("fed").iterdir()) == [f"part-0{k}" for k in range(4)]
    for name in NAMES:
        feeds = loaded(samples / f"{name}.npz")
        assert_same(run_model(chain, feeds), loaded(f"new/y/{name}.npz"), 1e-5)
        values = run_parts(parts, feeds)
        for file in part_files(parts):
            expected = {port.name: values[port.name] for port in session(file).get_inputs()}
            found = loaded(f"fed/{file.stem}/{name}.npz")
            assert found.keys() == expected.keys()
            assert_same(expected, found, 1e-5)


def test_each_part_is_loaded_once_and_released_before_the_next(parts, samples, monkeypatch):
    events, start, close = [], Stage.__init__, Stage.close
    monkeypatch.setattr(Stage, "__init__", lambda *a: events.append("open") or start(*a))
    monkeypatch.setattr(Stage, "close", lambda stage: events.append("close") or close(stage))
    assert list(run_folder(parts, samples)) == NAMES
    assert events == ["open", "close"] * 4


@pytest.mark.parametrize("name", ["sequence_value", "tree_ensemble_zipmap", "string_labels"])
def test_any_value_waits_on_disk_between_parts(awkward, tmp_path, name):
    path, folder = awkward(name), tmp_path / "samples"
    folder.mkdir()
    for sample in "ab":
        (folder / f"{sample}.npz").write_bytes(path.with_suffix(".inputs.npz").read_bytes())
    split_to_folder(path, tmp_path / "out", 3, verify=False)
    assert_same(run_model(path, feeds_of(path)), run_folder(tmp_path / "out", folder)["b"], 1e-5)


def test_one_sample_may_be_a_dict_and_its_feeds_may_be_all_that_is_kept(chain, parts, tmp_path):
    feeds = feeds_of(chain)
    assert_same(run_model(chain, feeds), run_folder(parts, feeds), 1e-5)
    written = run_folder(parts, chain.with_suffix(".inputs.npz"), boundaries=tmp_path / "fed")
    assert written[0] == tmp_path / "fed/part-00/plain_chain.inputs.npz" and len(written) == 4
    assert_same(feeds, loaded(written[0]))


def test_a_decoders_feeds_include_its_empty_caches(tmp_path):
    split_to_folder(fused_decoder(), tmp_path / "out", 2, verify=False)
    feeds = step_feeds(session(fused_decoder()), [3, 5], 0)
    written = run_folder(tmp_path / "out", feeds, boundaries=tmp_path / "fed")
    for file, path in zip(part_files(tmp_path / "out"), written, strict=True):
        assert onnxruntime.InferenceSession(file).run(None, loaded(path))


def test_mistaken_places_are_refused(refused, parts, samples, tmp_path):
    run = ["run", parts, "--inputs", samples]
    (tmp_path / "file").write_text("mine")
    (tmp_path / "empty").mkdir()
    assert "would destroy" in refused(*run, "-o", samples)
    assert "would destroy" in refused(*run, "-o", "fed/part-01", "--boundaries", "fed")
    assert "is a file" in refused(*run, "-o", "file")
    assert "is a file" in refused(*run, "--boundaries", "file")
    assert "--boundaries" in refused(*run)
    assert "no .npz" in refused("run", parts, "--inputs", "empty", "-o", "y")
    np.savez(samples / "b.1.npz", z=normal(1, 32))
    assert "b.1.npz" in refused(*run, "-o", "y", "--boundaries", "fed")


def test_a_boundary_that_no_npz_can_hold_is_refused_by_name(refused, awkward):
    path = awkward("sequence_value")
    split_to_folder(path, "out", 2, verify=False)
    line = ["run", "out", "--inputs", path.with_suffix(".inputs.npz"), "--boundaries", "fed"]
    assert "the seq(tensor(float)) that part 1 reads" in refused(*line)


def test_a_sample_that_fails_is_named_and_earlier_files_stay(tmp_path):
    text = "g (int64[n] i) => (float[n,4] y) { j = Abs(i) h = Gather(table, j) y = MatMul(h, w) }"
    split_to_folder(parse(text, table=(4, 4), w=(4, 4)), tmp_path / "out", cut_points=["j"])
    (samples := tmp_path / "samples").mkdir()
    np.savez(samples / "good.npz", i=[1])
    run_folder(tmp_path / "out", samples, tmp_path / "y", boundaries=tmp_path / "fed")
    np.savez(samples / "good.npz", i=[2])
    np.savez(samples / "odd.npz", i=[9])
    before = snapshot(tmp_path)
    with pytest.raises(RunError, match=r"'odd'.*part-01"):
        run_folder(tmp_path / "out", samples, tmp_path / "y", boundaries=tmp_path / "fed")
    assert snapshot(tmp_path) == before


def test_the_runner_takes_a_folder_of_samples_from_board_to_board(chain, parts, samples, tmp_path):
    boards, values = export_folder(parts, tmp_path / "boards", to="boards"), samples
    assert [folder.name for folder in boards] == [f"board-{k}" for k in range(4)]
    for folder in boards:
        assert runner(folder, values, folder / "out").returncode == 0
        values = folder / "out"
    assert runner(tmp_path / "boards", samples, tmp_path / "y").returncode == 0
    for name in NAMES:
        expected = run_model(chain, loaded(samples / f"{name}.npz"))
        for folder in (values, tmp_path / "y"):
            assert_same(expected, loaded(folder / f"{name}.npz"), 1e-5)
    assert "another folder" in runner(tmp_path / "boards", samples, samples).stderr
