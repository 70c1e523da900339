"""`load`: a model runs over several devices, from its own files."""

import logging
import os
import tempfile

import numpy as np
import onnx
import pytest

import onnxsplit
from onnxsplit import InfeasibleError, InputError, RunError, VerificationError, load
from onnxsplit.api import load as load_module
from onnxsplit.model.files.payloads import FileRange

from ..models.awkward import CASES
from ..models.decoder import causal_decoder, fused_decoder, in_float16
from ..run.crowd import decode_batches, together, users_of
from ..support import as_written, assert_same, feeds_of, normal, parse, saved, session, snapshot

THREE = ["cpu"] * 3


def stack(layers=6, width=64):
    body = " ".join(f"x{k + 1} = MatMul(x{k}, w{k})" for k in range(layers))
    text = f"g (float[n,{width}] x0) => (float[n,{width}] x{layers}) {{ {body} }}"
    return parse(text, **{f"w{k}": (width, width) for k in range(layers)})


@pytest.mark.parametrize("name", [name for name in CASES if "random" not in name])
def test_it_gives_the_models_outputs_and_writes_nothing(awkward, tmp_path, monkeypatch, name):
    path = awkward(name)
    before = snapshot(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with load(path, THREE, session_options=as_written) as pipe:
        assert_same(session(path).run(None, feeds_of(path)), pipe.run(None, feeds_of(path)), 2e-3)
        assert len(pipe.plan.parts) == 3 and snapshot(tmp_path) == before


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("options", [{}, {"strip": True}])
def test_it_reads_no_weight_itself(tmp_path, monkeypatch, external, options):
    onnx.save(stack(6, 512), path := tmp_path / "m.onnx", save_as_external_data=external)
    amounts, read = [], FileRange.read
    monkeypatch.setattr(FileRange, "read", lambda *a: amounts.append(a[2] - a[1]) or read(*a))
    load(path, THREE, **options).close()
    assert sum(amounts) < 512 * 512 * 4


def test_by_default_it_takes_the_cpu_and_logs_its_plan(chain, caplog):
    with caplog.at_level(logging.INFO, "onnxsplit"), load(chain) as pipe:
        assert pipe.get_providers() == ["CPUExecutionProvider"] and len(pipe.plan.parts) == 1
    assert str(pipe.plan) in caplog.text


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"n_parts": 4, "devices": ["cpu", "cpu"]}, 4),
        ({"cut_points": ["x2"]}, 2),
        ({"devices": ["cpu", ("CPUExecutionProvider", {})]}, 2),
        ({"max_memory": "40kB"}, 3),
        ({"devices": THREE, "balance": "flops", "dims": {"n": 7}}, 3),
        ({"devices": THREE, "unsupported": "Softmax"}, 3),
        ({"n_parts": 8, "slice": True, "verify": True}, 8),
        ({"devices": THREE, "fix_dims": True, "dims": {"n": 2}}, 3),
    ],
)
@pytest.mark.parametrize("is_a_file", [False, True])
def test_the_options_of_a_plan_mean_what_they_do_elsewhere(tmp_path, options, parts, is_a_file):
    model, feeds = stack(), {"x0": normal(2, 64)}
    with load(saved(model, tmp_path / "m.onnx") if is_a_file else model, **options) as pipe:
        assert_same(session(model).run(None, feeds), pipe.run(None, feeds), 1e-4)
        assert len(pipe.plan.parts) == parts


def test_bad_arguments_are_named(chain):
    with pytest.raises(TypeError, match="max_memroy"):
        load(chain, max_memroy="1GB")
    with pytest.raises(InputError, match="3 devices given for 2 parts"):
        load(chain, THREE, n_parts=2)
    with pytest.raises(InputError, match="no device"):
        load(chain, [])
    with pytest.raises(onnxsplit.DeviceError, match="cuda:0 is not available"):
        load(chain, ["cuda:0", "cpu"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [causal_decoder, fused_decoder])
@pytest.mark.parametrize("verify", [False, True])
def test_sequences_chunks_and_batches_work_as_on_a_folder(tmp_path, monkeypatch, make, verify):
    path, seen = saved(make(), tmp_path / "m.onnx"), decode_batches(monkeypatch)
    with load(path, ["cpu", "cpu"], max_batch=4, verify=verify) as pipe:
        users = users_of(pipe, make(), [3, 20, 7], chunk=4)
        users[1].rewind(9)
        for _ in range(3):
            together(users)
    assert max(seen) == 3


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
@pytest.mark.parametrize("change", ["overwritten", "truncated", "removed"])
def test_a_model_whose_files_change_is_not_run(tmp_path, change):
    onnx.save(stack(), path := tmp_path / "m.onnx", save_as_external_data=True, location="data")
    os.utime(data := tmp_path / "data", (0, 0))
    with load(path, THREE, max_memory="1GB") as pipe:  # which maps the weights
        pipe.run(None, {"x0": normal(2, 64)})
        size = data.stat().st_size if change == "overwritten" else 0
        data.unlink() if change == "removed" else data.write_bytes(bytes(size))
        with pytest.raises(RunError, match="data' has changed"):
            pipe.run(None, {"x0": normal(2, 64)})


def test_a_part_with_another_weight_is_refused_without_a_run(tmp_path, monkeypatch):
    def swapped(model, encode=load_module.encode_mapped):
        encoded = encode(model)
        proto = onnx.load_from_string(encoded.encoded)
        proto.graph.initializer[0].external_data[1].value = "0"  # its offset
        return type(encoded)(proto.SerializeToString(), encoded.data_folder)

    monkeypatch.setattr(load_module, "encode_mapped", swapped)
    with pytest.raises(VerificationError, match=r"'w0' in 'part-00.onnx' is not as in the model"):
        load(saved(stack(), tmp_path / "m.onnx"), THREE)


def test_in_little_memory_the_cpu_maps_what_it_can_and_refuses_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 9000}))
    with load(saved(stack(), tmp_path / "m.onnx")) as pipe:
        assert pipe.get_session_options().get_session_config_entry("session.disable_prepacking")
    with pytest.raises(InfeasibleError, match=r"needs about .* and 9(\.00)? kB are free"):
        load(saved(in_float16(fused_decoder()), tmp_path / "half.onnx"))


def test_auto_plans_for_this_machine_on_the_command_line(cli, chain):
    status, out, _ = cli(chain, "--max-memory", "auto", "--dry-run")
    assert status == 0 and "in 1 part" in out and "The parts are for cpu." in out


def test_optimum_takes_a_model_in_place(chain):
    with onnxsplit.optimum_session(chain, THREE) as pipe:
        assert len(pipe.plan.parts) == 3 and os.path.dirname(pipe._model_path) == str(chain.parent)
        assert np.isfinite(pipe.run(None, feeds_of(chain))[0]).all()
