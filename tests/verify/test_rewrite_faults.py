"""Verification catches a fault in each rewrite, where no sample would notice it."""

import json
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxsplit import VerificationError, split_to_folder, verify_folder
from onnxsplit.model.files.payloads import Strided
from onnxsplit.split.rewrite import apply, dedupe, forest, strip
from onnxsplit.split.rewrite import forest as trees
from onnxsplit.split.rewrite import rewriter as duplicates
from onnxsplit.split.rewrite import slices as constant_slices
from onnxsplit.split.rewrite.editor import Editor

from ..rewrite.test_forests import stumps, voting_stumps
from ..support import ROOT, normal, parse, saved

FIXTURES = ROOT / "tests/fixtures/v1"


@pytest.fixture
def caught(tmp_path, monkeypatch):
    """Check that a split verifies, and that with a patch its contents do not."""

    def split(model, patch, reason="", **options):
        result = split_to_folder(model, tmp_path / "right", **options)
        assert result.verification.passed and result.plan.rewrites
        monkeypatch.setattr(*patch)
        with pytest.raises(VerificationError, match=f"(?s)contents +failed.*{reason}"):
            split_to_folder(model, tmp_path / "wrong", **options)
        split_to_folder(model, tmp_path / "wrong", verify=False, **options)
        assert verify_folder(tmp_path / "wrong", model).checks[0].status == "failed"

    return split


def editing(change):
    """A patch by which the nodes that any rewrite makes are changed."""
    original = Editor.replace

    def replace_changed(editor, old, new):
        nodes = list(new)
        change(nodes)
        original(editor, old, nodes)

    return Editor, "replace", replace_changed


def lookup(rows=3000, columns=64):
    text = "g (int64[N] ids) => (float[N,?] y) { a = Gather(table, ids)  y = Tanh(a) }"
    return parse(text, table=(rows, columns))


def test_one_wrong_byte_in_a_slices_last_row(caught):
    class Wrong(Strided):
        def read(self, start, stop):
            data = super().read(start, stop)
            return data[:-4] + bytes([data[-4] ^ 1]) + data[-3:] if stop == self.size else data

    caught(lookup(), (constant_slices, "Strided", Wrong), "other data", n_parts=2, slice=True)


@pytest.mark.parametrize(
    "name", ["slice-matmul", "slice-gemm", "slice-conv", "slice-dequantized", "slice-nbits"]
)
def test_slices_that_are_joined_in_the_wrong_order(caught, name):
    def reverse(nodes):
        nodes[-1].input[:] = nodes[-1].input[::-1]

    caught(FIXTURES / name / "model.onnx", editing(reverse), "other data", n_parts=2, slice=True)


def test_a_tiny_bias_that_every_piece_takes_from_the_start(caught):
    text = "g (float[N,16] x) => (float[N,64] y) { y = Gemm(x, w, b) }"
    original = constant_slices.ConstantSlicer.take

    def take(slicer, name, axis, start, stop):
        return original(slicer, name, axis, *((0, stop - start) if name == "b" else (start, stop)))

    model = parse(text, w=(16, 64), b=normal(64) * np.float32(1e-7))
    caught(model, (constant_slices.ConstantSlicer, "take", take), "'b'", n_parts=2, slice=True)


def test_a_piece_with_another_attribute(caught):
    def scale(nodes):
        nodes[0].attribute.append(helper.make_attribute("beta", 1.000001))

    caught(FIXTURES / "slice-gemm/model.onnx", editing(scale), "beta", n_parts=2, slice=True)


def test_slices_are_compared_in_bounded_memory(tmp_path):
    path = saved(lookup(60_000, 256), tmp_path / "m.onnx")  # 61 MB
    split_to_folder(path, tmp_path / "out", 4, slice=True, verify=False)
    tracemalloc.start()
    passed, (_, peak) = verify_folder(tmp_path / "out").passed, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert passed and peak < 25e6


def test_tables_that_differ_in_one_element_are_merged(caught):
    table = normal(3000, 8)
    other = table.copy()
    other[2999, 7] += 1
    text = "g (int64[N] i) => (float[N,8] y) { a = Gather(v, i)  b = Gather(w, i)  y = Add(a, b) }"
    patch = duplicates.DuplicateFinder, "_identity", lambda self, tensor, form: 0
    caught(parse(text, v=table, w=other), patch, "other data", n_parts=2, dedupe=True)


def test_two_random_nodes_are_merged(caught):
    ones = np.ones((32, 32), np.float32)
    text = """g () => (float[32,32] y) {
        a = RandomNormalLike(v)  b = RandomNormalLike(w)  y = Sub(a, b) }"""

    class Pure(dedupe.Flow):
        def __init__(self, model):
            super().__init__(model)
            self.functions.is_pure = lambda node: True

    caught(parse(text, v=ones, w=ones), (dedupe, "Flow", Pure), "random", n_parts=1, dedupe=True)


RARE_BRANCH = """g (float[N,32] x, int64 mode) => (float[N,32] y) {
    rare = Equal(mode, magic)
    y = If(rare)<
        then_branch = t () => (float[N,32] c) {
            a = MatMul(x, u)  b = LeakyRelu<alpha=0.3>(a)  m = MatMul(b, v)  c = Sub(m, a) },
        else_branch = e () => (float[N,32] f) { d = MatMul(x, u)  f = MatMul(d, v) }> }"""


def rare_branch():
    return parse(RARE_BRANCH, u=(32, 32), v=(32, 32), magic=np.int64(12345))


def nested(nodes, op_type):
    return [n for node in nodes for a in node.attribute for n in a.g.node if n.op_type == op_type]


def test_an_attribute_is_stripped_from_a_branch_that_no_sample_takes(caught):
    original = strip._strip_node

    def strip_node(node):
        original(node)
        if node.op_type == "LeakyRelu":
            del node.attribute[:]

    caught(rare_branch(), (strip, "_strip_node", strip_node), "alpha", n_parts=1, strip=True)


def test_an_opened_if_swaps_operands_in_a_branch_that_no_sample_takes(caught):
    def swap(nodes):
        for node in nested(nodes, "Sub"):
            node.input[:] = node.input[::-1]

    caught(rare_branch(), editing(swap), n_parts=2)


def test_an_opened_if_hands_on_a_placeholder_for_the_real_value(caught):
    def swap(nodes):
        first, *_ = nodes
        branch = next(each.g for each in first.attribute if each.name == "then_branch")
        outputs = [value.name for value in branch.output]
        for value, name in zip(branch.output, outputs[::-1], strict=True):
            value.name = name

    caught(rare_branch(), editing(swap), n_parts=2)


def test_an_inlined_call_takes_a_default_for_the_value_that_it_was_given(caught):
    def nudge(nodes):
        for node in (node for node in nodes if node.op_type == "LeakyRelu"):
            node.attribute[0].f = np.nextafter(np.float32(0.7), np.float32(1))

    caught(FIXTURES / "inline/model.onnx", editing(nudge), "alpha", n_parts=2)


@pytest.mark.parametrize("attribute", ["nodes_values", "target_weights", "nodes_featureids"])
def test_a_forests_piece_has_one_wrong_number(caught, attribute):
    original = trees.Trees._select_by_id

    def select(self, start, stop):
        chosen = original(self, start, stop)
        chosen[attribute][-1] = (chosen[attribute][-1] + 1) % 6
        return chosen

    caught(stumps(24, 3), (trees.Trees, "_select_by_id", select), "trees", n_parts=2, slice=True)


def test_a_forests_base_values_are_left_out(caught):
    def drop(nodes):
        nodes[-1].input[0] = nodes[-2].input[0]

    model = stumps(24, 3, base_values=[0.5, -1.0, 2.0])
    caught(model, editing(drop), "do not add up", n_parts=2, slice=True)


def test_a_forest_counts_near_votes_as_tied(caught):
    caught(voting_stumps(30), (forest, "_TIE", np.float32(0.05)), "add up", n_parts=3, slice=True)


def test_one_copy_of_a_shared_weight_is_damaged(awkward, tmp_path):
    path, out = awkward("tied_weight"), tmp_path / "out"
    split_to_folder(path, out, 2, strip=True, verify=False)
    first, second = (onnx.load(out / f"part-0{k}.onnx") for k in range(2))
    held = {weight.name for weight in second.graph.initializer}
    tied = next(weight for weight in first.graph.initializer if weight.name in held)
    tied.raw_data = np.nextafter(numpy_helper.to_array(tied), np.float32(9)).tobytes()
    onnx.save(first, out / "part-00.onnx")
    assert "earlier part" in verify_folder(out).checks[0].detail


def test_a_folder_outlives_a_change_to_the_rewrite_that_made_it(monkeypatch):
    for rewriter in apply.REWRITERS.values():
        monkeypatch.setattr(rewriter, "apply", None)
    assert all(verify_folder(path).passed for path in FIXTURES.glob("*/parts"))


def test_each_rewrite_records_its_version_and_a_newer_one_is_refused(refused, tmp_path):
    shutil.copy(FIXTURES / "forest-classifier/model.onnx", "m.onnx")
    path = split_to_folder("m.onnx", "out", 2, slice=True, strip=True).files[-1]
    manifest = json.loads(path.read_text())
    assert [(r["kind"], r["version"]) for r in manifest["rewrites"]] == [
        ("strip", 1),
        ("forest", 2),
    ]
    manifest["rewrites"][1]["version"] = 99
    path.write_text(json.dumps(manifest))
    assert "version 99 of the rewrite 'forest'" in refused("verify", "out")
