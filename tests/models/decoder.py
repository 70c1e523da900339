"""A tiny decoder with key-value caches, and greedy generation from any whole decoder."""

import numpy as np
from onnx import TensorProto, numpy_helper

from ..support import parse, session

HEADS, HEAD_SIZE = 2, 16


def tiny_decoder(layers=4):
    """As in real exports, every layer measures the first layer's cache."""
    cache = f"float[batch,{HEADS},past,{HEAD_SIZE}]"
    pasts = ", ".join(f"{cache} past_{k}" for k in range(layers))
    presents = ", ".join(f"{cache.replace('past', 'total')} present_{k}" for k in range(layers))
    body = "".join(
        f"""
        flat{k} = MatMul(h{k}, w{k})  split{k} = Reshape(flat{k}, heads)
        new{k} = Transpose<perm=[0,2,1,3]>(split{k})
        present_{k} = Concat<axis=2>(past_{k}, new{k})
        keys{k} = Transpose<perm=[0,1,3,2]>(present_{k})  scores{k} = MatMul(new{k}, keys{k})
        odds{k} = Softmax(scores{k})  mixed{k} = MatMul(odds{k}, present_{k})
        back{k} = Transpose<perm=[0,2,1,3]>(mixed{k})  joined{k} = Reshape(back{k}, width)
        seen{k} = Shape<start=2, end=3>(past_0)  step{k} = Cast<to=1>(seen{k})
        wave{k} = Sin(step{k})  moved{k} = Add(joined{k}, wave{k})
        h{k + 1} = Add(h{k}, moved{k})"""
        for k in range(layers)
    )
    return parse(
        f"""g (int64[batch,seq] input_ids, {pasts}) => (float[batch,seq,20] logits, {presents}) {{
            h0 = Gather(table, input_ids) {body}  logits = MatMul(h{layers}, head) }}""",
        table=(20, 32),
        head=(32, 20),
        heads=np.int64([0, 0, HEADS, HEAD_SIZE]),
        width=np.int64([0, 0, 32]),
        **{f"w{k}": (32, 32) for k in range(layers)},
    )


def greedy_steps(model, prompt, count, heads=HEADS, head_size=HEAD_SIZE):
    """Yield each step's new ids and logits, from plain onnxruntime."""
    whole = session(model)
    inputs = [port.name for port in whole.get_inputs()]
    outputs = [port.name for port in whole.get_outputs()]
    empty = np.zeros((1, heads, 0, head_size), np.float32)
    caches, ids, seen = {name: empty for name in inputs if "past" in name}, np.array([prompt]), 0
    for _ in range(count):
        total = seen + ids.shape[1]
        step = {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(seen, total)[None],
        }
        results = dict(
            zip(outputs, whole.run(None, {n: (step | caches)[n] for n in inputs}), strict=True)
        )
        yield ids, results["logits"]
        renamed = {
            name: name.replace("_key_values", "").replace("past", "present") for name in caches
        }
        caches = {name: results[present] for name, present in renamed.items()}
        ids, seen = results["logits"][:, -1:].argmax(-1), total


def fused_decoder(layers=3):
    """As onnxruntime-genai builds them: GroupQueryAttention, with its lengths from the mask."""
    names = [f"{k}_{kind}" for k in range(layers) for kind in ("key", "value")]
    pasts = ", ".join(f"float[batch,{HEADS},past,{HEAD_SIZE}] past_{name}" for name in names)
    presents = ", ".join(f"float[batch,{HEADS},total,{HEAD_SIZE}] present_{name}" for name in names)
    body = "".join(
        f"""
        qkv{k} = MatMul(h{k}, w{k})
        a{k}, present_{k}_key, present_{k}_value = com.microsoft.GroupQueryAttention
            <num_heads={HEADS}, kv_num_heads={HEADS}>
            (qkv{k}, "", "", past_{k}_key, past_{k}_value, last, total)
        h{k + 1} = Add(h{k}, a{k})"""
        for k in range(layers)
    )
    return parse(
        f"""g (int64[batch,seq] input_ids, int64[batch,total] attention_mask, {pasts})
            => (float[batch,seq,20] logits, {presents}) {{
            count = ReduceSum<keepdims=0>(attention_mask, one)  less = Sub(count, one)
            last = Cast<to=6>(less)  width = Shape<start=1>(attention_mask)
            size = Squeeze(width)  total = Cast<to=6>(size)
            h0 = Gather(table, input_ids) {body}  logits = MatMul(h{layers}, head) }}""",
        '"": 21, "com.microsoft": 1',
        table=(20, 32),
        head=(32, 20),
        one=np.int64([1]),
        **{f"w{k}": (32, 96) for k in range(layers)},
    )


def causal_decoder(layers=3, sees=None):
    """As torch exports them, with a mask and positions. Its first part measures the last cache.

    `sees` makes the boolean `near` of the places `query` and `key`, to mask more than the future.
    """
    bias = "bias = Log(lower)"
    if sees:
        bias = f"""zero = Constant<value_int=0>()  one = Constant<value_int=1>()
        two = Constant<value_int=2>()  span = Constant<value_int=12>()
        last = Constant<value_ints=[-1]>()  sizes = Shape<start=1>(attention_mask)
        stop = Squeeze(sizes)  key = Range(zero, stop, one)  own = Range(diagonal, stop, one)
        query = Unsqueeze(own, last)  {sees}  allowed = Cast<to=1>(near)
        both = Mul(lower, allowed)  bias = Log(both)"""
    cache = f"float[batch,{HEADS},past,{HEAD_SIZE}]"
    pasts = ", ".join(f"{cache} past_{k}" for k in range(layers))
    presents = ", ".join(f"{cache.replace('past', 'total')} present_{k}" for k in range(layers))
    body = "".join(
        f"""
        flat{k} = MatMul(h{k}, w{k})  split{k} = Reshape(flat{k}, heads)
        new{k} = Transpose<perm=[0,2,1,3]>(split{k})
        present_{k} = Concat<axis=2>(past_{k}, new{k})
        keys{k} = Transpose<perm=[0,1,3,2]>(present_{k})  scores{k} = MatMul(new{k}, keys{k})
        masked{k} = Add(scores{k}, bias)  odds{k} = Softmax(masked{k})
        mixed{k} = MatMul(odds{k}, present_{k})  back{k} = Transpose<perm=[0,2,1,3]>(mixed{k})
        joined{k} = Reshape(back{k}, width)  h{k + 1} = Add(h{k}, joined{k})"""
        for k in range(layers)
    )
    return parse(
        f"""g (int64[batch,seq] input_ids, int64[batch,total] attention_mask,
            int64[batch,seq] position_ids, {pasts}) => (float[batch,seq,20] logits, {presents}) {{
            seen = Shape<start=2, end=3>(past_{layers - 1})  diagonal = Squeeze(seen)
            tokens = Gather(table, input_ids)  places = Gather(positions, position_ids)
            h0 = Add(tokens, places)  visible = Cast<to=1>(attention_mask)
            columns = Unsqueeze(visible, middle)  ids = Unsqueeze(input_ids, around)
            grid = Shape(ids)  square = Expand(columns, grid)
            lower = Trilu<upper=0>(square, diagonal)
            {bias} {body}  logits = MatMul(h{layers}, head) }}""",
        table=(20, 32),
        positions=(200, 32),
        head=(32, 20),
        heads=np.int64([0, 0, HEADS, HEAD_SIZE]),
        width=np.int64([0, 0, 32]),
        middle=np.int64([1, 2]),
        around=np.int64([1, 3]),
        **{f"w{k}": (32, 32) for k in range(layers)},
    )


def step_feeds(pipe, ids, past):
    ids = np.atleast_2d(np.int64(ids))
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones((len(ids), past + ids.shape[1]), np.int64),
        "position_ids": 0 * ids + past + np.arange(ids.shape[1]),
    }
    ports = [port for port in pipe.get_inputs() if port.name in feeds]
    return {port.name: np.tile(feeds[port.name], [*port.shape[:-2], 1, 1]) for port in ports}


def in_float16(model):
    """CUDA has no GroupQueryAttention in float32."""
    for weight in model.graph.initializer:
        if weight.data_type == TensorProto.FLOAT:
            halved = numpy_helper.to_array(weight).astype(np.float16)
            weight.CopyFrom(numpy_helper.from_array(halved, weight.name))
    for port in (*model.graph.input, *model.graph.output):
        if port.type.tensor_type.elem_type == TensorProto.FLOAT:
            port.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model
