"""Generated inputs."""

import ml_dtypes
import numpy as np
import pytest

from onnxsplit import split_to_folder

from ..support import parse


@pytest.mark.parametrize(
    "text",
    [
        # free dimensions that are not free
        "g (float[N,M] x) => (float[N,32] y) { a = MatMul(x, w)  y = Tanh(a) }",
        "g (float[N,32] x) => (float[32] y) { a = Reshape(x, flat)  y = MatMul(a, w) }",
        # ids behind other nodes
        """g (int32[N,S] x) => (float[?,32] y) {
            a = Cast<to=7>(x)  b = Reshape(a, any)  y = Gather(w, b) }""",
        # types that numpy lacks, crossing a cut and returned
        """g (bfloat16[N,32] x) => (bfloat16[N,32] y) {
            a = Identity(x)  y = Identity(a) }""",
        """g (seq(float[N,32]) x) => (float[?,32] y) {
            a = ConcatFromSequence<axis=0>(x)  y = MatMul(a, w) }""",
        """g (optional(float[N,32]) x) => (float[?,32] y) {
            a = OptionalGetElement(x)  y = MatMul(a, w) }""",
        """g (map(string,float) x) => (float[1,2] y) {
            a = ai.onnx.ml.DictVectorizer<string_vocabulary=["p","q"]>(x)  y = Neg(a) }""",
        """g (float[N,32] x) => (float[N,32] y) {
            a = MatMul(x, w)  y = Dropout(a, half, yes) }""",
        # a seed that a call leaves out
        """g (float[N,32] x) => (float[N,32] y) { a = MatMul(x, w)  y = local.Noise(a) }
            <domain: "local", opset_import: ["": 21]>
            Noise<s>(p) => (q) { q = RandomNormalLike<seed: float = @s>(p) }""",
        # one output listed twice
        "g (float[N,32] x) => (float[N,32] y, float[N,32] y) { a = MatMul(x, w)  y = Neg(a) }",
    ],
)
def test_generated_samples_suit_the_model(text, tmp_path):
    constants = {
        "flat": np.int64([32]),
        "any": np.int64([-1]),
        "half": np.float32(0.5),
        "yes": True,
    }
    model = parse(text, '"": 21, "ai.onnx.ml": 3, "local": 1', w=(32, 32), **constants)
    verification = split_to_folder(model, tmp_path / "out", 2).verification
    assert verification.passed, verification


def test_both_branches_of_a_switch_are_run(awkward, tmp_path):
    verification = split_to_folder(awkward("if_outer_scope"), tmp_path / "out", 2).verification
    assert "on 3 samples" in verification.checks[1].detail


def test_ids_fit_a_quantised_table_along_its_own_axis(tmp_path):
    model = parse(
        """g (int64[N] ids) => (float[64,N,16] y) {
            a = com.microsoft.GatherBlockQuantized<gather_axis=1, quantize_axis=2, block_size=16>
                (table, ids, scales)
            y = MatMul(a, w) }""",
        '"": 21, "com.microsoft": 1',
        table=np.ones((64, 3, 16), ml_dtypes.int4),
        scales=(64, 3, 1),
        w=(16, 16),
    )
    assert split_to_folder(model, tmp_path / "out", 2).verification.passed


def test_an_encoder_that_adds_a_whole_table_of_positions_gets_that_many_frames(tmp_path):
    """One frame would be broadcast over the table, and so run too."""
    model = parse(
        """g (float[batch,4,frames] features) => (float[batch,150,8] y) {
            a = Conv<strides=[2], pads=[1,1]>(features, kernel)  b = Transpose<perm=[0,2,1]>(a)
            c = Add(b, positions)  y = MatMul(c, w) }""",
        kernel=(8, 4, 3),
        positions=(150, 8),
        w=(8, 8),
    )
    verification = split_to_folder(model, tmp_path / "out", 2).verification
    assert verification.passed and "features [1, 4, 300]" in verification.checks[1].detail
