"""Samples are chosen by their activations, and nothing is run that the memory cannot hold."""

import numpy as np
import onnx
import pytest

from onnxsplit import (
    InfeasibleError,
    InputError,
    bench_folder,
    export_folder,
    plan_split,
    split_to_folder,
)
from onnxsplit.model.files.read import read_model
from onnxsplit.model.graph.flow import Flow
from onnxsplit.ort.stage import Stage
from onnxsplit.split.probe import host_memory
from onnxsplit.split.probe import samples as sampler

from ..support import normal, parse, python

ATTENTION = """maps = Conv(sample, stem)  columns = Reshape(maps, flat)
    tokens = Transpose<perm=[0,2,1]>(columns)  scores = MatMul(tokens, columns)
    shares = Softmax(scores)  y = MatMul(shares, tokens)"""


def latent_model(sides="height,width", first=""):
    """Its scores take 8 bytes for each pair of pixels: 134 MB at 64x64, and 20 GB at 224x224."""
    body = first + ATTENTION.replace("(sample", "(x") if first else ATTENTION
    return parse(
        f"g (float[batch,4,{sides}] sample) => (float[batch,?,8] y) {{ {body} }}",
        stem=(8, 4, 1, 1),
        flat=np.int64([0, 8, -1]),
    )


@pytest.fixture
def fed(monkeypatch):
    """The shapes of `sample` in every run."""
    shapes, run = [], Stage.run

    def spy(stage, inputs, *call, **named):
        shapes.extend(np.shape(value) for name, value in inputs.items() if name == "sample")
        return run(stage, inputs, *call, **named)

    monkeypatch.setattr(Stage, "run", spy)
    return shapes


def score_bytes(shape):
    return 8 * shape[0] * (shape[2] * shape[3]) ** 2


def with_free(monkeypatch, size):
    monkeypatch.setattr(host_memory, "free_memory", lambda: size)


@pytest.mark.parametrize("inputs", [None, {"sample": normal(1, 4, 16, 16)}])
def test_samples_of_a_latent_are_small_and_unlike(tmp_path, fed, inputs):
    assert split_to_folder(latent_model(), tmp_path / "out", 2, inputs=inputs).verification.passed
    first, second = list(dict.fromkeys(fed))[:2]
    assert len({first[2], *second[2:]}) == 3 and second[0] == 2
    assert max(map(score_bytes, fed)) <= 1.5 * sampler.MODEST  # a trial has three rows


def test_a_model_that_refuses_small_sides_gets_larger_ones(tmp_path, fed):
    model = latent_model(
        first="blocks = SpaceToDepth<blocksize=64>(sample)  x = DepthToSpace<blocksize=64>(blocks) "
    )
    check = split_to_folder(model, tmp_path / "out", 2).verification.checks[1]
    assert check.status == "passed" and "[1, 4, 64, 64], [2, 4, 64, 64]" in check.detail


@pytest.mark.parametrize(
    ("sides", "options"),
    [
        ("512,512", {}),
        ("height,width", {"dims": {"height": 512, "width": 512}}),
        ("height,width", {"inputs": {"sample": np.zeros((1, 4, 512, 512), np.float32)}}),
    ],
)
def test_what_cannot_run_in_the_memory_at_hand_is_not_verified(
    tmp_path, monkeypatch, fed, sides, options
):
    with_free(monkeypatch, 8e9)
    verdict = split_to_folder(latent_model(sides), tmp_path / "out", 2, **options).verification
    assert not (verdict.passed or verdict.failed or fed)
    said = verdict.checks[1].detail
    assert all(words in said for words in ("not enough memory", "[1, 4, 512, 512]", "8.00 GB"))


def test_further_samples_and_trials_keep_within_the_free_memory(tmp_path, monkeypatch, fed):
    with_free(monkeypatch, 25e6)  # one row needs twice 8 MB
    assert split_to_folder(latent_model("32,32"), tmp_path / "out", 2).verification.passed
    assert set(fed) == {(1, 4, 32, 32)}
    with pytest.raises(InputError, match="not enough memory"):
        export_folder(tmp_path / "out", tmp_path / "models", to="triton", max_batch=4)


def test_timing_takes_a_smaller_sample_if_the_plans_does_not_fit(tmp_path, monkeypatch, fed):
    with_free(monkeypatch, 100e6)
    monkeypatch.setattr("onnxsplit.api.timer._SECONDS_A_PART", 0.01)
    split_to_folder(latent_model(), tmp_path / "out", 2, balance="time", verify=False)
    bench_folder(tmp_path / "out", latent_model(), seconds=0.01)
    assert set(fed) == {(1, 4, 32, 32)}


def test_timing_loads_no_weights_that_do_not_fit(tmp_path, monkeypatch):
    split_to_folder(model := products("float16", 4, 512), tmp_path / "out", 2, verify=False)
    with_free(monkeypatch, 2.5e6)  # a weight takes 1 MB in float32
    with pytest.raises(InfeasibleError, match=r"timing part \d needs"):
        plan_split(model, 2, balance="time")
    with pytest.raises(InfeasibleError, match="all parts needs"):
        bench_folder(tmp_path / "out", model)


@pytest.mark.parametrize("wrapper", ["function", "If"])
def test_activations_inside_a_body_count(tmp_path, fed, wrapper):
    head = "g (float[batch,4,height,width] sample) => (float[batch,?,8] z)"
    text = f"""{head} {{ y = local.attend(sample, stem, flat)  z = Neg(y) }}
        <domain: "local", opset_import: ["": 21]>
        attend (sample, stem, flat) => (y) {{ {ATTENTION} }}"""
    if wrapper == "If":
        branch = f"b () => (float[?,?,8] y) {{ {ATTENTION} }}"
        text = f"{head} {{ v = If(yes) <then_branch={branch}, else_branch={branch}>  z = Neg(v) }}"
    weights = {"stem": (8, 4, 1, 1), "flat": np.int64([0, 8, -1]), "yes": np.bool_(True)}
    model = parse(text, '"": 21, "local": 1', **weights)
    assert split_to_folder(model, tmp_path / "out", 1).verification.passed
    assert len(set(fed)) > 1 and max(map(score_bytes, fed)) <= 1.5 * sampler.MODEST


def test_attention_that_holds_no_scores_is_not_charged_for_them(tmp_path, monkeypatch):
    with_free(monkeypatch, 50e6)  # the scores would be 134 MB
    model = parse(
        """g (float[1,2048,32] x) => (float[1,2048,32] y) {
            a = com.microsoft.MultiHeadAttention<num_heads=8>(x, x, x)  y = Neg(a) }""",
        '"": 21, "com.microsoft": 1',
    )
    assert split_to_folder(model, tmp_path / "out", 2).verification.passed


@pytest.mark.parametrize("sides", ['"8*height","width * 8"', "rows,columns"])
def test_an_image_beside_a_latent_is_tried_at_eight_times_its_size(tmp_path, sides):
    model = parse(
        f"""g (float[b,4,height,width] sample, float[b,3,{sides}] hint) => (float[b,8,?,?] y) {{
            small = Conv<strides=[8,8]>(hint, w)  y = Concat<axis=1>(sample, small) }}""",
        w=(4, 3, 8, 8),
    )
    check = split_to_folder(model, tmp_path / "out", 2).verification.checks[1]
    assert check.status == "passed" and "(sample [1, 4, 64, 64]" in check.detail


def test_guessed_sizes_never_make_a_model_seem_too_large(tmp_path):
    """Nothing but a run shows the six sizes, and 64 of each would make 275 GB."""
    model = parse(
        """g (float[n,4] x) => (float[?,?,?,?,?,?] y) {
            top = ReduceMax<keepdims=0>(x)  one = Div(top, top)  count = Cast<to=7>(one)
            sizes = Mul(count, six)  wide = Expand(top, sizes)  y = Neg(wide) }""",
        six=np.int64([2] * 6),
    )
    assert split_to_folder(model, tmp_path / "out", 2).verification.passed


def test_costs_are_estimated_at_a_latents_size_if_an_images_is_too_heavy():
    image = parse("g (float[b,3,h,w] x) => (float[b,3,h,w] y) { a = Relu(x)  y = Neg(a) }")
    assert plan_split(image, 2, dims={"b": 4096}).input_shapes["x"] == (4096, 3, 224, 224)
    assert plan_split(latent_model(), 2).input_shapes["sample"] == (1, 4, 64, 64)


@pytest.mark.parametrize("options", [{"n_parts": 2}, {}, {"cut_points": ["tokens"]}])
def test_a_refusal_names_the_sizes_that_it_assumed(options):
    with pytest.raises(InfeasibleError, match=r"for the CPU, at sample \[1, 4, 64, 64\].*`dims`"):
        plan_split(latent_model(), max_memory="10MB", estimate_for="cpu", **options)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000000\n")
    (tmp_path / "memory.stat").write_text("anon 1000000\nfile 3000000\n")
    monkeypatch.setattr(host_memory, "_CGROUPS", {"": (str(tmp_path), "memory.max", "anon")})
    assert host_memory.free_memory() == 4e6
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory.free_memory() > 1e8


def products(kind, layers=16, width=1024):
    """A chain whose weights are float16, or are dequantised first, or each before its use."""
    element = "float16" if kind == "float16" else "float"
    steps = [f"y{k} = MatMul(x{k}, w{k})  x{k + 1} = Softmax(y{k})" for k in range(layers)]
    unpack = [f"w{k} = DequantizeLinear(q{k}, scale)" for k in range(layers)]
    lines = {
        "float16": steps,
        "first": unpack + steps,
        "in turn": map(" ".join, zip(unpack, steps, strict=True)),
    }[kind]
    block = normal(width, width)
    weights = {f"w{k}": np.float16(block / (9 + k)) for k in range(layers)}
    if kind != "float16":
        weights = {f"q{k}": np.int8(block * (9 + k)) for k in range(layers)}
        weights["scale"] = np.float32(0.01)
    ports = f"({element}[b,{width}] x0) => ({element}[b,{width}] x{layers})"
    return parse(f"g {ports} {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize("kind", ["float16", "first", "in turn"])
def test_the_order_of_a_run_is_the_one_that_unpacks_weights_late(kind):
    flow = Flow(read_model(products(kind, width=64)))
    assert host_memory.is_best_run_in_file_order(flow) == (kind != "first")


PEAK = """
import sys, threading, psutil, onnxsplit
from onnxsplit.verify import outputs
outputs._PREPACKED_UP_TO = 0  # as for a large model
onnxsplit.split_to_folder(onnxsplit.demo_model(), sys.argv[2] + ".warm", 2)
me, done, seen = psutil.Process(), threading.Event(), []
def anonymous():
    return (info := me.memory_info()).rss - info.shared
def watch():
    while not done.wait(0.001):
        seen.append(anonymous())
before = anonymous()
threading.Thread(target=watch, daemon=True).start()
assert onnxsplit.split_to_folder(sys.argv[1], sys.argv[2], 2, providers="cpu").verification.passed
print(max(seen) - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float16", "first", "in turn"])
def test_verification_never_holds_all_weights_in_float32(tmp_path, kind):
    onnx.save(products(kind, 24, 2048), tmp_path / "m.onnx", save_as_external_data=True)
    rise = python("-c", PEAK, tmp_path / "m.onnx", tmp_path / "out", check=True).stdout
    assert int(rise) < 24 * 2048 * 2048 * 4 / 3
