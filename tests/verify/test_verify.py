"""Verification proves, or says that it did not."""

import json
import os
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest

from onnxsplit import VerificationError, split_to_folder, verify_folder
from onnxsplit.verify.verdict import Inconclusive, Mismatch, largest_error

from ..support import assert_chain_equals, custom_ops_library, normal, parse, saved


def edit(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def test_a_miswired_part_fails(cli, awkward, tmp_path):
    def swap_operands(model):
        node = next(node for node in model.graph.node if node.op_type == "Concat")
        node.input[:] = node.input[::-1]

    cli(awkward("unet_skips"), "-n", 2, "-o", "out")
    edit("out/part-01.onnx", swap_operands)
    status, out, _ = cli("verify", "out")
    assert status == 1 and out.startswith("FAILED") and "part-01.onnx" in out


@pytest.mark.parametrize("external_data", ["always", "never"])
def test_one_flipped_bit_in_a_row_that_no_sample_reads_fails(cli, tmp_path, external_data):
    table = normal(5000, 8)
    model = parse(
        "g (int64[N] ids) => (float[N,8] y) { rows = Gather(table, ids)  y = Tanh(rows) }",
        table=table,
    )
    np.savez("in.npz", ids=[0, 1])
    cli(saved(model, tmp_path / "m.onnx"), "-n", 2, "-o", "out", "--external-data", external_data)
    holder = max((tmp_path / "out").iterdir(), key=lambda path: path.stat().st_size)
    content = bytearray(holder.read_bytes())
    content[content.index(table[4321].tobytes())] ^= 1
    holder.write_bytes(content)
    assert_chain_equals(model, tmp_path / "out", {"ids": np.array([0, 1])})
    status, out, _ = cli("verify", "out", "--inputs", "in.npz")
    assert status == 1 and "'table'" in out and f"{4321 * 32:,}" in out


def swap(folder):
    first, second = folder / "part-01.onnx", folder / "part-02.onnx"
    content = first.read_bytes()
    shutil.copyfile(second, first)
    second.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / "part-01.onnx", 3000),
        lambda folder: (folder / "part-01.onnx").unlink(),
        swap,
        lambda folder: edit(folder / "part-01.onnx", lambda m: m.graph.node.pop()),
        lambda folder: edit(folder / "part-01.onnx", lambda m: m.ClearField("metadata_props")),
        lambda folder: edit(folder / "part-01.onnx", lambda m: m.graph.input[0].ClearField("type")),
    ],
)
def test_a_truncated_swapped_or_edited_part_fails(cli, parts, damage):
    damage(parts)
    status, out, _ = cli("verify", parts, "--json")
    assert status == 1 and "part-01.onnx" in json.loads(out)["checks"][0]["detail"]


def test_another_model_fails(parts, awkward):
    assert verify_folder(parts, awkward("tied_weight")).failed


def test_a_moved_folder_verifies_and_a_lost_model_exits_3(cli, chain, parts, tmp_path):
    moved = parts.rename(tmp_path / "moved")
    assert cli("verify", moved)[0] == 0
    model = chain.rename(tmp_path / "renamed.onnx")
    status, out, error = cli("verify", moved)
    assert status == 3 and "NOT VERIFIED" in out and "--model" in error
    assert cli("verify", moved, "--model", model)[0] == 0


def test_parts_that_give_other_outputs_are_not_kept(parts, tmp_path):
    """With its seeding turned off, a random node makes a chain that truly differs."""
    model = parse(
        """g (float[N,32] x) => (float[N,32] y) {
            a = MatMul(x, w)  noise = RandomUniformLike(a)  y = Add(a, noise) }""",
        w=(32, 32),
    )
    before = sorted(parts.iterdir())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(VerificationError, match="differs"):
        patch.setattr("onnxsplit.verify.runs.needs_seeds", lambda model: False)
        split_to_folder(model, parts, 3, force=True)
    assert sorted(parts.iterdir()) == before
    assert split_to_folder(model, parts, 3, force=True).verification.passed


def test_outputs_that_are_all_nan_prove_nothing(cli, tmp_path):
    model = parse("g (float[N,8] x) => (float[N,8] y) { zero = Sub(x, x)  y = Div(zero, zero) }")
    status, out, _ = cli(saved(model, tmp_path / "m.onnx"), "-n", 2)
    assert status == 0 and "NOT VERIFIED" in out and "all NaN" in out
    assert cli("verify", "m.parts")[0] == 3


class TestUnknownOperators:
    TEXT = """g (string[N] x) => (string[N] y) {} {{
        a = Identity(x)  b = ai.onnx.contrib.StringUpper(a)  y = Identity(b) }}"""

    def model(self, tmp_path, hints=""):
        model = parse(self.TEXT.format(hints), '"": 21, "ai.onnx.contrib": 1')
        return saved(model, tmp_path / "m.onnx")

    def test_they_split_where_types_are_declared(self, cli, tmp_path):
        status, out, _ = cli(self.model(tmp_path, "<string[N] b>"), "-n", 3)
        assert status == 0 and "NOT VERIFIED" in out and "StringUpper" in out
        assert cli("verify", "m.parts")[0] == 3

    def test_an_unknown_type_is_never_cut_at(self, refused, cli, tmp_path):
        assert "--custom-ops" in refused(self.model(tmp_path), "-n", 3)
        assert cli(self.model(tmp_path), "-n", 2)[0] == 0

    def test_their_library_types_verifies_and_runs_them(self, cli, tmp_path):
        library = ["--custom-ops", custom_ops_library()]
        assert cli(self.model(tmp_path), "-n", 3, "--verify", *library)[0] == 0
        np.save("words.npy", ["quiet"])
        assert cli("run", "m.parts", "--inputs", "words.npy", "-o", "y.npz", *library)[0] == 0
        assert np.load("y.npz")["y"].tolist() == ["QUIET"]


@pytest.mark.parametrize(
    ("expected", "actual", "tolerance"),
    [
        (np.float32([1, 2]), np.nextafter(np.float32([1, 2]), np.float32(3)), 0),
        (np.float32([1, 2]), np.float32([1, np.nan]), 0.1),
        (np.float32([np.inf, 2]), np.float32([-np.inf, 2]), 0.1),
        (np.float32([1, 1]), np.float32([1]), 0.1),
        (np.float32([-1e9, 1, 2]), np.float32([-1e9, 1, 2.1]), 1e-3),
        (np.float32([-1e9] * 99 + [2]), np.float32([-1e9] * 99 + [2.1]), 1e-3),
        (np.float32([-1e4, -1.2e4, 0.01]), np.float32([-1e4, -1.2e4, 0.011]), 1e-3),
        (np.float32([640, 300] + [0.01] * 80), np.float32([640, 300] + [0.02] * 80), 1e-3),
        (np.float32([1e-8, 2e-8]), np.float32([1e-8, 2.1e-8]), 1e-3),
        (np.int64([1000]), np.int64([1001]), 0.1),
        ([{"a": 0.5}], [{"b": 0.5}], 0.1),
    ],
)
def test_differences_are_noticed(expected, actual, tolerance):
    assert largest_error({"y": expected}, {"y": expected}, tolerance) == 0
    with pytest.raises(Mismatch):
        largest_error({"y": expected}, {"y": actual}, tolerance)


@pytest.mark.parametrize("mask", [-300, -999, -1000, -1e4, -65504, -1e9, -3e38])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.95])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_mask_hides_no_error(mask, share, is_added):
    logits = 8 * normal(1000)
    masked = round(1000 * share)
    logits[:masked] = mask + logits[:masked] * is_added
    wrong = logits.copy()
    wrong[-1] += 0.3
    with pytest.raises(Mismatch):
        largest_error({"y": logits}, {"y": wrong}, 1e-3)


def test_a_mask_hides_no_error_among_large_logits():
    logits = np.append(30 * normal(500) - 100, np.full(500, -1000, np.float32))
    with pytest.raises(Mismatch):
        largest_error({"y": logits}, {"y": np.where(logits > -50, logits + 0.3, logits)}, 1e-3)


def test_comparing_takes_little_room_beside_the_outputs():
    expected = normal(4000, 4000)
    actual = np.nextafter(expected, np.float32(9))
    tracemalloc.start()
    try:
        assert largest_error({"y": expected}, {"y": actual}, 1e-3) > 0
        assert tracemalloc.get_traced_memory()[1] < expected.nbytes / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_a_sum_that_cancels_is_judged_by_its_neighbours(scale):
    expected = np.append(normal(50), np.float32([0, 1e-9])) * np.float32(scale)
    assert largest_error({"y": expected}, {"y": expected + np.float32(1e-6 * scale)}, 1e-5) > 0


def test_a_few_flipped_labels_fail_only_where_bits_must_match():
    expected, actual = {"y": np.int64([1, 2, 3, 4])}, {"y": np.int64([1, 2, 4, 4])}
    with pytest.raises(Mismatch, match="1 of 4"):
        largest_error(expected, actual, 0)
    with pytest.raises(Inconclusive, match="rounding"):
        largest_error(expected, actual, 1e-2)


def test_a_type_that_numpy_lacks_is_cut_at_only_on_request(tmp_path):
    model = parse(
        """g (float[N,32] x, string[N] s) => (float[N,32] y, string[N] t) {
            a = MatMul(x, v)  half = Cast<to=16>(a)  b = Cast<to=1>(half)  y = MatMul(b, w)
            t = Identity(s) }""",
        v=(32, 32),
        w=(32, 32),
    )
    assert split_to_folder(model, tmp_path / "a", 2, relay=True).verification.passed
    forced = split_to_folder(model, tmp_path / "b", cut_points=["half"], relay=True).verification
    assert not forced.failed and "Cut elsewhere" in forced.checks[1].detail
