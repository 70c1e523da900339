"""Bad input gets one message that names the cause, exit 2, and nothing written."""

import json
import os
import pickle
import shutil
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnxsplit.model.files import wire

from ..support import feeds_of, link, normal, parse, python, saved


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>404</html>", "HTML page"),
        (pickle.dumps({"weight": [1.0]}, 2), "PyTorch"),
        ((24).to_bytes(8, "little") + b'{"w":{"dtype":"F32"}}   ', "safetensors"),
        (b"just some words\n", "not an ONNX model"),
        (onnx.ModelProto(ir_version=8).SerializeToString(), "no graph"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(refused, tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    message = refused("model.onnx", "-n", 2)
    assert cause in message and "model.onnx" in message


def test_a_torch_archive(refused, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    assert "PyTorch" in refused("model.pt", "-n", 2)


def test_an_ort_file(refused, chain, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(chain, options)
    assert ".ort format" in refused("model.ort", "-n", 2)


def test_a_missing_file_a_folder_and_a_truncated_file(refused, chain):
    assert "'gone.onnx' does not exist" in refused("gone.onnx", "-n", 2)
    (chain.parent / "empty").mkdir()
    assert "is a folder with no .onnx" in refused(chain.parent / "empty", "-n", 2)
    chain.write_bytes(chain.read_bytes()[:9000])
    assert "truncated" in refused(chain, "-n", 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-n", 17], "at most 16"),
        (["-n", 0], "at least 1"),
        (["-n", "two"], "invalid int"),
        ([], "say how to split"),
        (["-n", 2, "--cut", "tanh_3"], "not both"),
        (["--cut", "tanh_33x"], "Did you mean 'tanh_33'"),
        (["--cut", "x"], "an input of the model"),
        (["--cut", "y"], "no node after the cut"),
        (["--cut", "tanh_3,tanh_13"], "Repeat --cut"),
        (["-n", 3, "--speeds", "1,2"], "--speeds asks for 2 parts"),
        (["--speeds", "1,0"], "must be positive"),
        (["--max-size", "1,5GB"], "ambiguous"),
        (["--max-memory", "1,5GB"], "ambiguous"),
        (["--max-size", "500"], "no unit"),
        (["-n", 2, "--dim", "rows=3"], "Its inputs name 'batch'"),
        (["-n", 2, "--dim", "batch"], "batch=1,seq=128"),
        (["-n", 2, "--providers", "cude"], "Did you mean 'cuda'"),
        (["-n", 2, "--profile", "p.json"], "--balance time"),
        (["-n", 2, "--custom-ops", "none.so"], "operator library"),
        (["-n", 2, "--dry-run", "--verify"], "verifies nothing"),
        (["-n", 2, "--report", "no/such/r.html"], "folder does not exist"),
    ],
)
def test_a_request_that_cannot_be_met(refused, chain, arguments, cause):
    assert cause in refused(chain, *arguments)


def test_a_mistyped_command(refused):
    assert "Did you mean 'verify'" in refused("verfy", "out")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, b)  b = Neg(a)  y = Neg(b)", "cycle through"),
        ("y = Add(x, ghost)", "nothing defines 'ghost'"),
        ("a = Neg(x)", "nothing defines 'y'"),
        ("y = Neg(x)  y = Abs(x)", "defines 'y' a second time"),
        ("y = Loop(x, x)<body = b () => (float z) { z = Neg(ghost) }>", "nothing defines 'ghost'"),
    ],
)
def test_a_broken_graph(refused, tmp_path, body, cause):
    model = parse(f"g (float[2] x) => (float[2] y) {{ {body} }}")
    assert cause in refused(saved(model, tmp_path / "m.onnx"), "-n", 1)


class TestExternalData:
    @pytest.fixture
    def model(self, awkward):
        return awkward("external_one_file")

    def relocate(self, model, **entries):
        proto = onnx.load(model, load_external_data=False)
        for entry in proto.graph.initializer[0].external_data:
            entry.value = entries.get(entry.key, entry.value)
        model.write_bytes(proto.SerializeToString())

    def test_a_missing_or_short_file(self, refused, model):
        os.truncate(model.with_suffix(".onnx_data"), 5000)
        assert "too short" in refused(model, "-n", 2)
        model.with_suffix(".onnx_data").unlink()
        assert "'external_one_file.onnx_data'" in refused(model, "-n", 2)

    @pytest.mark.parametrize(
        "route", ["../private.bin", "absolute", "link.bin", "linked/private.bin"]
    )
    def test_nothing_outside_the_models_folder_is_read(self, refused, model, tmp_path, route):
        (tmp_path / "private.bin").write_bytes(bytes(9000))
        if route.startswith("link"):
            link(model.parent / "link.bin", tmp_path / "private.bin")
            link(model.parent / "linked", tmp_path)
        self.relocate(model, location=route.replace("absolute", str(tmp_path / "private.bin")))
        assert "outside the model's folder" in refused(model, "-n", 2)

    @pytest.mark.parametrize("entries", [{"offset": "-4"}, {"offset": "x"}, {"length": "12"}])
    def test_a_bad_offset_or_length(self, refused, model, entries):
        self.relocate(model, **entries)
        assert "offset or length" in refused(model, "-n", 2)


class TestInputs:
    def test_a_wrong_name_shape_or_type(self, refused, chain):
        for arrays, cause in [
            ({"X": normal(2, 32)}, "'X' in 'in.npz' is not an input"),
            ({}, "needs 'x'"),
            ({"x": normal(2, 31)}, "has shape [2, 31], but the model declares [batch, 32]"),
            ({"x": np.full((2, 32), "a")}, "do not fit tensor(float)"),
            ({"x": np.full((2, 32), None)}, "pickled objects"),
        ]:
            np.savez("in.npz", **arrays)
            assert cause in refused(chain, "-n", 2, "--inputs", "in.npz")

    def test_a_file_that_is_not_numpy(self, refused, chain):
        assert "not a readable numpy file" in refused(chain, "-n", 2, "--inputs", chain)

    def test_values_that_the_model_rejects(self, refused, awkward):
        np.save("ids.npy", np.array([5000]))
        assert "Gather" in refused(awkward("tied_transpose"), "-n", 2, "--inputs", "ids.npy")

    def test_fractions_are_not_rounded_to_ids(self, refused, awkward):
        np.save("ids.npy", np.array([1.5]))
        assert "do not fit" in refused(awkward("tied_transpose"), "-n", 2, "--inputs", "ids.npy")

    def test_each_format_and_wider_types_give_the_same_outputs(self, cli, awkward, tmp_path):
        path = awkward("tied_transpose")
        cli(path, "-n", 2, "-o", "out")
        ids = feeds_of(path)["ids"]
        np.savez("named.npz", ids=ids)
        np.savez_compressed("unnamed.npz", ids.astype(np.float64))
        np.save("single.npy", ids.astype(">i4"))
        (tmp_path / "test_data_set_0").mkdir()
        onnx.save_tensor(numpy_helper.from_array(ids), "test_data_set_0/input_0.pb")
        results = set()
        for source in ("named.npz", "unnamed.npz", "single.npy", "test_data_set_0"):
            assert cli("run", "out", "--inputs", source, "-o", "y.npz")[0] == 0
            results.add(np.load("y.npz")["y"].tobytes())
        assert len(results) == 1


class TestManifest:
    @pytest.mark.parametrize(
        ("edit", "cause"),
        [
            (lambda m: m.update(format_version=2), "Upgrade onnxsplit"),
            (lambda m: m.pop("format"), "onnxsplit did not write it"),
            (lambda m: m.pop("parts"), "'parts' is missing"),
            (lambda m: m["parts"][0].update(files=[7]), "wrong type"),
            (lambda m: m["parts"][0].update(files=["../source/plain_chain.onnx"]), "outside"),
            (lambda m: m["parts"][0].update(files=["/part-00.onnx"]), "outside"),
            (lambda m: m["parts"][1]["inputs"][0].update(from_part=3), "nothing before part 1"),
        ],
    )
    def test_a_damaged_or_newer_one(self, refused, parts, edit, cause):
        manifest = json.loads((parts / "manifest.json").read_text())
        edit(manifest)
        (parts / "manifest.json").write_text(json.dumps(manifest))
        assert cause in refused("verify", parts)
        assert cause in refused("export", parts, "-o", "gpus", "--gpus", "0")

    def test_a_truncated_or_missing_one(self, refused, parts):
        os.truncate(parts / "manifest.json", 100)
        assert "is damaged" in refused("verify", parts)
        (parts / "manifest.json").unlink()
        assert "has no manifest.json" in refused("merge", parts, "-o", "m.onnx")

    def test_a_part_that_is_a_link_to_elsewhere(self, refused, parts, tmp_path):
        (parts / "part-00.onnx").rename(tmp_path / "moved.onnx")
        link(parts / "part-00.onnx", tmp_path / "moved.onnx")
        assert "outside" in refused("verify", parts)

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_one_saved_by_a_windows_editor_still_opens(self, cli, parts, encoding):
        path = parts / "manifest.json"
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
        assert cli("verify", parts)[0] == 0


class TestOrdinaryPlaces:
    def test_spaces_accents_and_a_read_only_folder(self, cli, awkward, tmp_path):
        folder = shutil.move(awkward("external_one_file").parent, tmp_path / "mes modèles (1)")
        (folder / "external_one_file.onnx").rename(folder / "modèle final.onnx")
        folder.chmod(0o555)
        assert "VERIFIED\n" in cli(folder / "modèle final.onnx", "-n", 2, "--verify")[1]
        assert cli("verify", "modèle final.parts")[0] == 0

    def test_a_hub_cache_with_a_random_node(self, cli, tmp_path):
        model = parse(
            """g (float[N,32] x) => (float[N,32] y) {
                a = MatMul(x, v)  r = RandomNormalLike(a)  b = Add(a, r)  y = MatMul(b, w) }""",
            v=(32, 32),
            w=(32, 32),
        )
        for folder in ("blobs", "snapshots/main"):
            (tmp_path / folder).mkdir(parents=True)
        onnx.save(model, "snapshots/main/m.onnx", save_as_external_data=True, location="m.data")
        for name, blob in (("m.onnx", "0a"), ("m.data", "0b")):
            os.rename(f"snapshots/main/{name}", f"blobs/{blob}")
            link(f"snapshots/main/{name}", f"../../blobs/{blob}")
        assert "bit-identical" in cli("snapshots/main/m.onnx", "-n", 2, "--verify")[1]


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux resource limits")
class TestLimits:
    def run_capped(self, path, *arguments):
        def cap():
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
            resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

        command = ["-m", "onnxsplit", path, "-n", 2, "-o", path.with_name("out"), *arguments]
        return python(*command, preexec_fn=cap, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})

    @pytest.mark.slow
    def test_too_many_nodes(self, chain):
        nodes = wire.field(wire.NODE, b"") * 20_000_000
        chain.write_bytes(chain.read_bytes() + wire.field(wire.GRAPH, nodes))
        result = self.run_capped(chain)
        assert result.returncode == 2 and "more than 2,000,000 nodes" in result.stderr

    @pytest.mark.parametrize("depth", [35, 3000])
    def test_too_deep_a_nesting(self, chain, depth):
        graph = b""
        for _ in range(depth):
            graph = wire.field(
                wire.NODE, wire.field(wire.delimited(5), wire.field(wire.delimited(6), graph))
            )
        chain.write_bytes(chain.read_bytes() + wire.field(wire.GRAPH, graph))
        result = self.run_capped(chain)
        assert result.returncode == 2 and "more than 30 deep" in result.stderr

    @pytest.mark.parametrize(
        ("last", "cause"), [("Neg", "2,000,000 nodes"), ("f0", "calls itself")]
    )
    def test_functions_that_multiply_or_recurse(self, tmp_path, last, cause):
        model = parse("g (float[2] x) => (float[2] y) { y = d.f0(x) }", '"": 21, "d": 1')
        for level, callee in enumerate([*(f"f{k}" for k in range(1, 60)), last]):
            calls = [helper.make_node(callee, [a], [b], domain="d") for a, b in ("ab", "bc")]
            model.functions.append(helper.make_function("d", f"f{level}", "a", "c", calls, []))
        result = self.run_capped(saved(model, tmp_path / "m.onnx"))
        assert result.returncode == 2 and cause in result.stderr

    def test_too_large_a_sample(self, tmp_path):
        model = parse("g (float[900000,900000] x) => (float[?,?] y) { a = Neg(x)  y = Abs(a) }")
        result = self.run_capped(saved(model, tmp_path / "m.onnx"), "--verify")
        assert result.returncode == 3 and "not enough memory" in result.stderr
