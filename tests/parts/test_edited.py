"""Parts that other tools have converted: comparing, merging, exporting and running them."""

import json
import shutil
import warnings
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper, version_converter
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from onnxsplit import (
    InputError,
    Pipeline,
    compare_folders,
    export_folder,
    merge_folder,
    run_folder,
    split_to_folder,
    verify_folder,
)
from onnxsplit.folder.manifest import open_folder
from onnxsplit.split.parts.merging import roles_from_parts

from ..export.test_gpus import runner
from ..models.awkward import CASES
from ..models.decoder import causal_decoder, fused_decoder, tiny_decoder
from ..support import (
    assert_same,
    default_session,
    feeds_of,
    normal,
    parse,
    part_files,
    passes_checker,
    run_model,
    run_parts,
    saved,
)


@pytest.fixture
def edited(parts, tmp_path):
    verify_folder(parts)
    return shutil.copytree(parts, tmp_path / "edited")


def edit(folder, index, change):
    path = part_files(folder)[index]
    model = onnx.load(path)
    onnx.save(change(model) or model, path)


def scaled(factor):
    def change(model):
        weight = model.graph.initializer[0]
        values = numpy_helper.to_array(weight) * np.float32(factor)
        weight.CopyFrom(numpy_helper.from_array(values, weight.name))

    return change


def in_float16(model):
    return convert_float_to_float16(model, keep_io_types=False)


def quantise(folder, index, feeds):
    class Reader(quantization.CalibrationDataReader):
        samples = iter([feeds])

        def get_next(self):
            return next(self.samples, None)

    path = part_files(folder)[index]
    quantization.quantize_static(path, path, Reader())


def merged(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "NOT VERIFIED")
        return merge_folder(folder, folder.with_name("merged.onnx"), allow_edited=True)[0]


def two_parts(tmp_path, *models):
    """Give a folder whose parts, from x over h to y, have been replaced with any two models."""
    text = "g (float[n,4] x) => (float[n,4] y) { h = Relu(x) y = Neg(h) }"
    split_to_folder(parse(text), tmp_path / "two", cut_points=["h"])
    for model, path in zip(models, part_files(tmp_path / "two"), strict=True):
        saved(model, path)
    return tmp_path / "two"


def assert_merges_to_the_chain(folder):
    path, feeds = merged(folder), {"x": normal(3, 4)}
    expected = run_parts(folder, feeds)["y"]
    assert_same(expected, run_model(path, feeds)["y"], 1e-6)
    assert_same(expected, default_session(path).run(None, feeds)[0], 1e-5)
    assert passes_checker(path)
    return onnx.load(path)


FIRST, SECOND = "g (float[n,4] x) => (float[n,4] h)", "g (float[n,4] h) => (float[n,4] y)"


def test_compare_gives_the_errors_that_plain_sessions_show(cli, chain, parts, edited):
    edit(edited, 1, scaled(1.01))
    edit(edited, 2, scaled(1.1))
    feeds, inputs = feeds_of(chain), chain.with_suffix(".inputs.npz")
    found = json.loads(cli("compare", parts, edited, "--inputs", inputs, "--json")[1])
    ours, theirs, true = part_files(edited), part_files(parts), run_parts(parts, feeds)

    def decibels(files, name):
        noise = run_parts(files, feeds)[name] - true[name]
        return pytest.approx(10 * np.log10((true[name] ** 2).sum() / (noise**2).sum()), abs=0.05)

    name, part = onnx.load(ours[2]).graph.output[0].name, found["parts"][2]
    assert part["alone_db"] == decibels([*theirs[:2], ours[2]], name)
    assert part["chained_db"] == decibels(ours[:3], name)
    assert part["at_outputs_db"] == decibels([*theirs[:2], ours[2], theirs[3]], "y")
    assert found["error_db"] == decibels(ours, "y") and found["worst"] == 2
    assert [part["alone"] > 0 for part in found["parts"]] == [False, True, True, False]
    assert [part["chained"] > 0 for part in found["parts"]] == [False, True, True, True]
    status, out, _ = cli("compare", parts, edited)
    assert status == 0 and "Worst: part 2" in out and "made up" in out and "VERIFIED" not in out


def test_the_worst_part_is_the_one_that_harms_the_outputs(tmp_path):
    text = """g (float[n,4] x) => (float[n,4] y) {
        a = MatMul(x, w0) b = MatMul(a, w1) faint = Mul(b, tiny)
        c = Add(faint, x) y = MatMul(c, w2) }"""
    model = parse(text, w0=(4, 4), w1=(4, 4), w2=(4, 4), tiny=np.float32(1e-4))
    split_to_folder(model, tmp_path / "a", cut_points=["a", "c"])
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    edit(copy, 0, scaled(2))
    edit(copy, 2, scaled(1.01))
    found = compare_folders(tmp_path / "a", copy)
    assert found.worst == 2 and found.parts[0].alone > 10 * found.parts[2].alone


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_plain_copy_has_no_error_and_merges_to_the_model(awkward, tmp_path, name):
    path = awkward(name)
    split_to_folder(path, tmp_path / "a", 3, verify=False, relay=len(name) % 2 == 0)
    found = compare_folders(tmp_path / "a", tmp_path / "a", inputs=feeds_of(path))
    assert found.worst is None and not any(part.chained for part in found.parts)
    whole = merged(tmp_path / "a")
    assert_same(run_model(path, feeds_of(path)), run_model(whole, feeds_of(path)), 5e-3)


def test_random_nodes_draw_alike_on_every_track(tmp_path):
    text = """g (float[n,4] x) => (float[n,4] y) {
        h = MatMul(x, w) noise = RandomNormalLike(h) y = Add(h, noise) }"""
    split_to_folder(parse(text, w=(4, 4)), tmp_path / "a", cut_points=["h"])
    edit(shutil.copytree(tmp_path / "a", tmp_path / "b"), 0, scaled(1.001))
    first, second = compare_folders(tmp_path / "a", tmp_path / "b").parts
    assert second.alone == 0 and 0 < first.at_outputs == second.chained < 2e-3


def test_compare_takes_a_folder_of_samples_and_a_folder_of_parts_alone(parts, edited, tmp_path):
    (edited / "manifest.json").unlink()
    edit(edited, 3, scaled(np.nan))
    (samples := tmp_path / "samples").mkdir()
    for rows in (1, 2, 3):
        np.savez(samples / f"{rows}.npz", x=normal(rows, 32))
    found = compare_folders(parts, edited, inputs=samples)
    assert (found.samples, found.worst, found.parts[3].alone) == (3, 3, np.inf)
    assert "infinite" in str(found) and json.dumps(found.to_dict(), allow_nan=False)


def test_a_float16_boundary_is_converted_to_compare_and_must_fit_to_merge(refused, parts, edited):
    edit(edited, 1, in_float16)
    assert [0 < p.alone < 5e-3 for p in compare_folders(parts, edited).parts] == [0, 1, 0, 0]
    error = refused("merge", edited, "-o", "m.onnx", "--allow-edited")
    assert "tensor(float) in 'part-00.onnx', and a tensor(float16) in 'part-01.onnx'" in error
    for index in (0, 2, 3):
        edit(edited, index, in_float16)
    feeds = {"x": normal(2, 32).astype(np.float16)}
    assert_same(run_parts(edited, feeds)["y"], run_model(merged(edited), feeds)["y"], 1e-2)


def as_int8(model):
    model.graph.node.insert(0, helper.make_node("Cast", ["q"], ["f"], to=TensorProto.FLOAT))
    name = model.graph.node[0].input[0] = model.graph.node[1].input[0]
    model.graph.node[1].input[0], model.graph.input[0].type.tensor_type.elem_type = "f", 3
    assert model.graph.input[0].name == name


def with_another_input(model):
    model.graph.input.append(helper.make_tensor_value_info("more", 1, [1]))


def with_another_output(model):
    model.graph.output[0].name = model.graph.node[0].output[0]


def with_another_width(model):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 7


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (as_int8, "tensor(int8)"),
        (with_another_input, "a new input, 'more'"),
        (with_another_output, "has lost its output"),
        (with_another_width, "has the shape"),
    ],
)
def test_ports_that_no_longer_fit_are_refused_by_name(refused, parts, edited, change, said):
    edit(edited, 2, change)
    for line in (
        ["compare", parts, edited],
        ["merge", edited, "-o", "m.onnx", "--allow-edited"],
        ["export", edited, "-o", "out", "--to", "boards", "--allow-edited"],
    ):
        assert said in (error := refused(*line)) and "part-02.onnx" in error


def test_compare_names_a_mistaken_folder(refused, chain, parts, edited):
    edit(edited, 0, scaled(2))
    assert "Name first the parts as they were written" in refused("compare", edited, parts)
    split_to_folder(chain, "other", 2, verify=False)
    assert "the same split" in refused("compare", parts, "other")
    (edited / "part-03.onnx").unlink()
    assert "'part-03.onnx' is missing" in refused("compare", parts, edited)


def test_quantised_parts_need_the_flag_and_are_unverified(cli, refused, chain, parts, edited):
    feeds = feeds_of(chain)
    fed = run_folder(parts, feeds, boundaries="fed")
    for index in (1, 2):
        quantise(edited, index, dict(np.load(fed[index])))
    expected = {"y": run_parts(edited, feeds)["y"]}
    for line in (["merge", edited, "-o", "m.onnx"], ["export", edited, "-o", "out", "--gpus", 0]):
        assert "--allow-edited" in refused(*line)
        status, _, error = cli(*line, "--allow-edited")
        assert status == 0 and "'part-01.onnx', 'part-02.onnx' are unverified" in error
    assert_same(expected, run_model("m.onnx", feeds))
    inputs = chain.with_suffix(".inputs.npz")
    assert runner(edited.with_name("out"), inputs, "y.npz", "--cpu").returncode == 0
    assert_same(run_folder("out", feeds, devices="cpu"), dict(np.load("y.npz")))
    for folder in (edited, "out"):
        status, out, _ = cli("verify", folder)
        assert status == 1 and "onnxsplit compare" in " ".join(out.split())
    assert "--allow-edited" in refused("merge", "out", "-o", "again.onnx")
    assert compare_folders(parts, "out").worst in (1, 2)


@pytest.mark.parametrize("to", ["boards", "triton"])
def test_an_export_takes_an_edited_parts_own_data_file(chain, edited, tmp_path, to):
    path, feeds = edited / "part-01.onnx", feeds_of(chain)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="mine.bin")
    with pytest.warns(UserWarning, match="part-01.onnx' are unverified"):
        export_folder(edited, tmp_path / "out", to=to, allow_edited=True)
    shutil.rmtree(edited)
    assert_same(run_model(chain, feeds), run_folder(tmp_path / "out", feeds), 1e-5)


def test_what_was_proven_is_not_believed_of_an_edited_part(chain, edited):
    path = edited / "part-01.onnx"
    with Pipeline(edited, micro_batch=1) as pipe:
        pipe.run(None, feeds_of(chain))
    quantization.quantize_dynamic(path, path)
    with Pipeline(edited, micro_batch=1) as pipe, pytest.warns(match="one scale over the rows"):
        pipe.run(None, feeds_of(chain))
    with pytest.raises(InputError, match="cannot batch"):
        export_folder(edited, edited.with_name("t"), to="triton", max_batch=4, allow_edited=True)


def test_clashing_names_are_told_apart_and_equal_constants_shared(tmp_path):
    body = """{{ [node] t = MatMul({0}, w) k = Transpose(same) [other] u = MatMul(t, k)
        {2} = Neg(u) on = Constant<value = bool {{1}}>()
        {1} = If(on) <then_branch = a () => (float[n,4] {3}) {{ {3} = Add({2}, t) }},
                      else_branch = b () => (float[n,4] e) {{ e = Abs(t) }}> }}"""
    first = parse(
        FIRST + body.format("x", "h", "p", "q"), w=normal(4, 4), same=normal(4, 4, seed=5)
    )
    second = parse(SECOND + body.format("h", "y", "q", "x"), w=(4, 4), same=normal(4, 4, seed=5))
    for model in (first, second):
        model.graph.value_info.append(helper.make_tensor_value_info("t", 1, ["unk__0", 4]))
    whole = assert_merges_to_the_chain(two_parts(tmp_path, first, second))
    assert len(whole.graph.initializer) == 3 and b"unk__0" not in whole.SerializeToString()
    assert [node.op_type for node in whole.graph.node].count("Transpose") == 1


def with_functions(head, source, target, inner, opset=21):
    imports = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    text = f"""{head} {{ t = local.Outer({source}) {target} = local.Same(t) }}
        {imports} Outer (a) => (b) {{ b = local.Inner(a) }}
        {imports} Inner (a) => (b) {{ b = {inner}(a) }}
        {imports} Same (a) => (b) {{ b = Neg(a) }}"""
    return parse(text, f'"": {opset}, "local": 1')


def test_functions_of_one_name_keep_their_own_bodies(tmp_path):
    models = with_functions(FIRST, "x", "h", "Tanh"), with_functions(SECOND, "h", "y", "Exp")
    whole = assert_merges_to_the_chain(two_parts(tmp_path, *models))
    assert sorted(f.name for f in whole.functions) == ["Inner", "Inner_", "Outer", "Outer_", "Same"]


def test_an_older_opset_is_raised_and_keeps_its_meaning(tmp_path):
    text = """{ s = Constant<value = int64[3] {0, 2, 2}>() t = Reshape(x, s) u = Softmax<axis=1>(t)
        v = Unsqueeze<axes=[0]>(u) m = ReduceMean<axes=[0], keepdims=0>(v) f = Flatten(m)
        h = MatMul(f, w) }"""
    first = parse(FIRST + text, '"": 11, "ai.onnx.ml": 1', ir_version=6, w=(4, 4))
    second = parse(SECOND + "{ y = Gelu(h) }", '"": 21, "ai.onnx.ml": 3')
    whole = assert_merges_to_the_chain(two_parts(tmp_path, first, second))
    assert [(each.domain, each.version) for each in whole.opset_import] == [("", 21)]


def test_a_function_of_an_older_opset_is_raised_too(tmp_path):
    old = with_functions(FIRST, "x", "h", "Softmax", opset=12)
    assert_merges_to_the_chain(two_parts(tmp_path, old, with_functions(SECOND, "h", "y", "Exp")))


def test_a_part_that_onnx_raised_by_itself_merges_with_the_others(chain, edited):
    edit(edited, 1, lambda model: version_converter.convert_version(model, 22))
    assert_same(run_model(chain, feeds_of(chain)), run_model(merged(edited), feeds_of(chain)))


def test_a_conversion_that_changes_the_numbers_is_refused(tmp_path, monkeypatch):
    def careless(model, version):
        model.graph.node[0].op_type = "Sigmoid"
        return model

    first = parse(FIRST + "{ h = Tanh(x) }", '"": 11')
    folder = two_parts(tmp_path, first, parse(SECOND + "{ y = Gelu(h) }"))
    monkeypatch.setattr(version_converter, "convert_version", careless)
    with pytest.raises(InputError, match="changed the meaning"):
        merged(folder)


def test_versions_of_a_foreign_domain_are_not_guessed_at(tmp_path):
    first = parse(FIRST + "{ h = mine.Op(x) }", '"": 21, "mine": 1')
    second = parse(SECOND + "{ y = mine.Op(h) }", '"": 21, "mine": 2')
    with pytest.raises(InputError, match="version 2 of 'mine'"):
        merged(two_parts(tmp_path, first, second))


def test_one_static_part_among_dynamic_ones_is_not_merged(edited):
    def static(model):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1

    edit(edited, 2, static)
    with pytest.raises(InputError, match="Fix the sizes of all parts"):
        merged(edited)


def test_a_part_of_another_size_needs_the_flag_though_there_are_no_checksums(refused, parts):
    edit(parts, 0, lambda model: setattr(model, "producer_name", "another tool"))
    assert "another size" in refused("merge", parts, "-o", "m.onnx")


def test_with_no_checksums_an_edit_that_cannot_be_seen_is_still_warned_of(parts, tmp_path):
    edit(parts, 1, scaled(2))
    with pytest.warns(UserWarning, match="no checksums"):
        merge_folder(parts, tmp_path / "m.onnx", allow_edited=True)


def test_an_export_of_edited_parts_is_not_called_damaged(cli, refused, edited):
    edit(edited, 1, scaled(2))
    assert cli("export", edited, "--allow-edited", "--to", "boards", "-o", "boards")[0] == 0
    error = refused("merge", "boards", "-o", "m.onnx")
    assert "is an edited part. Pass --allow-edited" in error and "damaged" not in error


def test_a_selection_whose_size_changes_is_not_blamed_for_that(tmp_path):
    text = """g (float[n] x) => (float[k] y) <float[1] far = {1}, float[1] near = {1},
        float zero = {0}> { h = Sub(x, far) z = Sub(h, near) c = Greater(z, zero)
        y = Compress(z, c) }"""
    split_to_folder(parse(text), tmp_path / "parts", cut_points=["h"])
    edited = shutil.copytree(tmp_path / "parts", tmp_path / "edited")
    edit(edited, 0, scaled(3))
    edit(edited, 1, scaled(1.1))
    found = compare_folders(tmp_path / "parts", edited, inputs={"x": np.arange(0, 9, 0.01, "f4")})
    assert [part.at_outputs for part in found.parts] == [np.inf, np.inf]
    assert found.worst == 0 and "cannot rank them" in " ".join(str(found).split())
    assert found.notes[1].startswith("With part 1 edited, 'y' has another shape")


@pytest.mark.parametrize("decoder", [causal_decoder, fused_decoder, tiny_decoder])
def test_a_decoder_keeps_its_roles_when_converters_use_one_name_in_each_part(tmp_path, decoder):
    def roles():
        found = roles_from_parts(*open_folder(tmp_path / "parts"), {}).inputs
        return [(role.name, role.kind, role.batch, role.tokens, role.past) for role in found]

    split_to_folder(decoder(), tmp_path / "parts", 3, verify=False)
    before = roles()
    for index in range(3):
        edit(tmp_path / "parts", index, partial(convert_float_to_float16, keep_io_types=True))
    assert open_folder(tmp_path / "parts")[1].is_edited and roles() == before


def test_parts_run_after_a_converter_has_made_an_input_a_constant(awkward, tmp_path):
    def drop_the_input(model):
        weights = {weight.name for weight in model.graph.initializer}
        kept = [value for value in model.graph.input if value.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(kept)

    path = awkward("overridable_initializer")
    split_to_folder(path, tmp_path / "parts", 3, verify=False)
    for index in range(3):
        edit(tmp_path / "parts", index, drop_the_input)
    feeds = {"x": feeds_of(path)["x"]}
    assert_same(run_model(path, feeds), run_folder(tmp_path / "parts", feeds), 1e-5)


def test_parts_that_have_become_float16_throughout_say_so_and_run(chain, edited):
    for index in range(4):
        edit(edited, index, in_float16)
    found = run_folder(edited, feeds_of(chain))["y"]
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, run_model(chain, feeds_of(chain))["y"], atol=0.05)
    with Pipeline(edited) as pipe:
        assert pipe.get_inputs()[0].type == "tensor(float16)"
