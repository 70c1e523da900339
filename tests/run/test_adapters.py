"""A LoRA adapter that `run_options` activates applies in every stage, however a request runs."""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxsplit import Pipeline, RunError, split_to_folder

from ..models.decoder import fused_decoder, step_feeds
from ..support import assert_same, held_up, normal, parse, session
from .crowd import decode_batches

pytestmark = pytest.mark.filterwarnings("error")
ONE_LAYER = "base# = MatMul(x#, w#)  low# = MatMul(x#, down#)  more# = MatMul(low#, up#)"


def adaptable():
    """Three layers whose adapters have rank 0, unless they are given."""
    ports = "".join(f", float[8,r{k}] down{k}, float[r{k},8] up{k}" for k in range(3))
    layers = (
        f"{ONE_LAYER.replace('#', str(k))}  x{k + 1} = Add(base{k}, more{k})" for k in range(3)
    )
    shapes = {"w": (8, 8), "down": (8, 0), "up": (0, 8)}
    weights = {f"{name}{k}": shape for name, shape in shapes.items() for k in range(3)}
    return parse(
        f"g (float[b,8] x0 {ports}) => (float[b,8] x3) {{ {' '.join(layers)} }}", **weights
    )


def activating(path, **weights):
    """Return run options, and the adapter, which must outlive them."""
    file = onnxruntime.AdapterFormat()
    as_value = onnxruntime.OrtValue.ortvalue_from_numpy
    file.set_parameters({name: as_value(array) for name, array in weights.items()})
    file.export_adapter(str(path))
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(path))
    options.add_active_adapter(adapter)
    return options, adapter


def tuned(path, layers=range(3)):
    down = {f"down{k}": normal(8, 2, seed=k) for k in layers}
    return activating(path, **down, **{f"up{k}": normal(2, 8, seed=9 + k) for k in layers})


@pytest.mark.parametrize("layers", [range(3), [2]])
@pytest.mark.parametrize(("relay", "micro_batch"), [(False, None), (True, None), (False, 2)])
def test_a_request_gets_the_tuned_answer_and_the_next_the_plain_one(
    tmp_path, layers, relay, micro_batch
):
    options, _adapter = tuned(tmp_path / "a.onnx_adapter", layers)
    whole, feeds = session(adaptable()), {"x0": normal(5, 8)}
    assert not np.allclose(whole.run(None, feeds, options), whole.run(None, feeds), atol=0.1)
    split_to_folder(adaptable(), tmp_path / "out", 3, relay=relay)
    with Pipeline(tmp_path / "out", micro_batch=micro_batch) as pipe:
        for given in (options, None, onnxruntime.RunOptions()):
            assert_same(whole.run(None, feeds, given), pipe.run(None, feeds, given), 1e-4)


def test_a_stage_that_gives_strings_takes_its_share_of_the_adapter(tmp_path):
    model, (options, _adapter) = adaptable(), tuned(tmp_path / "a.onnx_adapter")
    model.graph.node.append(onnx.helper.make_node("Cast", ["x3"], ["text"], to=8))
    model.graph.output.append(onnx.helper.make_tensor_value_info("text", 8, ["b", 8]))
    split_to_folder(model, tmp_path / "out", 3, verify=False)
    with Pipeline(tmp_path / "out") as pipe:
        arguments = ["x3"], {"x0": normal(2, 8)}, options
        assert_same(session(model).run(*arguments), pipe.run(*arguments), 1e-4)


def test_an_adapter_for_another_model_is_refused(tmp_path):
    options, _adapter = activating(tmp_path / "a.onnx_adapter", stranger=normal(8, 2))
    split_to_folder(adaptable(), tmp_path / "out", 2, verify=False)
    with Pipeline(tmp_path / "out") as pipe, pytest.raises(RunError, match="stranger"):
        pipe.run(None, {"x0": normal(1, 8)}, options)


def test_chunks_and_batches_take_each_sequences_own_adapter(tmp_path, monkeypatch):
    model, seen = fused_decoder(), decode_batches(monkeypatch)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w2", 1, [32, 96]))
    options, _adapter = activating(tmp_path / "a.onnx_adapter", w2=normal(32, 96) / 4)
    whole, chosen = session(model), [options, None] * 4
    texts = [[(k + 3 * place) % 20 for place in range(9 + k)] for k in range(8)]
    split_to_folder(model, tmp_path / "out", 2)
    with Pipeline(tmp_path / "out", max_batch=4) as pipe:
        users = [(pipe.sequence(chunk=4), *each) for each in zip(texts, chosen, strict=True)]
        for sequence, text, given in users:
            sequence.run(["logits"], step_feeds(pipe, text[:-1], 0), given)
        with held_up(pipe):
            answers = [
                sequence.submit(["logits"], step_feeds(pipe, text[-1:], len(text) - 1), given)
                for sequence, text, given in users
            ]
        for text, given, answer in zip(texts, chosen, answers, strict=True):
            pasts = (port.name for port in whole.get_inputs() if "past" in port.name)
            empty = dict.fromkeys(pasts, np.zeros((1, 2, 0, 16), np.float32))
            (logits,) = whole.run(["logits"], step_feeds(whole, text, 0) | empty, given)
            assert_same(logits[:, -1:], answer.result()[0], 1e-4)
    assert sum(seen) == 8
