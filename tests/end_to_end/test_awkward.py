"""Every awkward model, through every way of splitting and running it."""

from collections import Counter

import numpy as np
import onnx
import pytest

from onnxsplit import Pipeline, merge_folder, split_to_folder, verify_folder
from onnxsplit.model.files.read import read_model
from onnxsplit.model.files.write import to_proto
from onnxsplit.split.cuts.ordering import Orderings, Partition
from onnxsplit.split.parts.writer import build_parts
from onnxsplit.split.probe.workload import Workload

from ..models.awkward import CASES
from ..support import (
    assert_chain_equals,
    assert_same,
    feeds_of,
    part_files,
    passes_checker,
    run_model,
    session,
    snapshot,
)

pytestmark = pytest.mark.parametrize("name", CASES)


def tolerance(name):
    return 5e-3 if name == "fp16" else 0


def at_another_batch_size(path, feeds):
    declared = {port.name: port.shape for port in session(path).get_inputs()}
    grown = {
        name: np.concatenate([value, value], declared[name].index("batch"))
        if "batch" in declared.get(name, ())
        else value
        for name, value in feeds.items()
    }
    return grown | ({"layout": np.int64([2, 2, 3, 32])} if "layout" in feeds else {})


@pytest.mark.parametrize("n_parts", [2, 3, 4])
def test_it_splits_and_verifies(name, n_parts, awkward, tmp_path):
    path, out = awkward(name), tmp_path / "out"
    result = split_to_folder(path, out, n_parts)
    assert result.verification.passed, result.verification
    assert len(part_files(out)) == n_parts and not result.plan.rewrites
    assert result.plan.lower_bound <= result.plan.heaviest
    for feeds in (feeds_of(path), at_another_batch_size(path, feeds_of(path))):
        assert_chain_equals(path, out, feeds, tolerance(name))
    if passes_checker(path) and name != "unknown_rank":
        assert all(map(passes_checker, part_files(out)))


def test_every_cut_that_the_planner_allows_is_right(name, awkward):
    path = awkward(name)
    feeds, checked = feeds_of(path), passes_checker(path) and name != "unknown_rank"
    analysis = Workload.of(()).analyse(read_model(path))
    for ordering in Orderings(analysis):
        positions = np.flatnonzero(ordering.possible)
        assert len(positions) >= 3
        # The deep chain repeats one node 3,000 times, and a cut costs a second there.
        for cut in positions[:: 499 if name == "deep_chain" else 1]:
            partition = Partition(ordering, [0, cut, len(ordering)])
            parts = [to_proto(part.model) for part in build_parts(partition)]
            assert_chain_equals(path, parts, feeds, tolerance(name))
            assert not checked or all(map(passes_checker, parts))


def test_a_relayed_part_needs_only_the_one_before(name, awkward, tmp_path):
    path, out = awkward(name), tmp_path / "out"
    assert split_to_folder(path, out, 3, relay=True).verification.passed
    assert_chain_equals(path, out, feeds_of(path), tolerance(name), relay=True)


@pytest.mark.parametrize("external_data", ["always", "never"])
def test_the_same_input_gives_the_same_bytes(name, external_data, awkward, tmp_path):
    path = awkward(name)
    for out in ("a", "b"):
        split_to_folder(path, tmp_path / out, 3, external_data=external_data, verify=False)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    assert verify_folder(tmp_path / "a", inputs=path.with_suffix(".inputs.npz")).passed


def test_stripping_and_deduplicating_change_no_result(name, awkward, tmp_path):
    path, out = awkward(name), tmp_path / "out"
    split_to_folder(path, out, 2, strip=True, dedupe=True, slice=True, verify=False)
    assert verify_folder(out).passed


def test_a_pipeline_gives_the_models_outputs(name, awkward, tmp_path):
    path, out = awkward(name), tmp_path / "out"
    split_to_folder(path, out, 4, verify=False)
    feeds, whole = feeds_of(path), session(path)
    with Pipeline(out) as pipe:
        assert [p.name for p in pipe.get_inputs()] == [p.name for p in whole.get_inputs()]
        assert [p.type for p in pipe.get_outputs()] == [p.type for p in whole.get_outputs()]
        for outputs in (pipe.run(None, feeds), pipe.submit(feeds).result()):
            # Optimised sessions fuse quantised operators, which may move a value by a step or two.
            slack = 0.1 if name.startswith("qdq") else tolerance(name) or 1e-4
            assert_same(whole.run(None, feeds), outputs, slack)


@pytest.mark.parametrize("relay", [False, True])
def test_merging_gives_back_the_nodes_and_weights(name, relay, awkward, tmp_path):
    path, out, joined = awkward(name), tmp_path / "out", tmp_path / "joined.onnx"
    split_to_folder(path, out, 4, relay=relay, verify=False)
    merge_folder(out, joined, external_data="never")
    before, after = to_proto(read_model(path)), onnx.load(joined)
    for field in ("node", "initializer", "sparse_initializer", "input", "output"):
        assert getattr(after.graph, field) == getattr(before.graph, field)
    assert Counter(f.name for f in after.functions) == Counter(f.name for f in before.functions)
    assert_same(run_model(path, feeds_of(path)), run_model(joined, feeds_of(path)))
