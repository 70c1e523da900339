"""Small models with each kind of cache and state."""

import numpy as np

from ..support import normal, parse

_SMALL_NUMBERS = {
    **{word: np.int64(value) for word, value in {"zero": 0, "one": 1}.items()},
    **{f"at{k}": np.int64([k]) for k in range(3)},
    "end": np.int64([1 << 30]),
}


def summing(mix="x = Identity(e)", inputs="", head="y = Identity(z)", outputs="", **weights):
    """A causal decoder that sums its cache. `mix` makes x from e, and `head` makes y from z."""
    return parse(
        f"""g (int64[b,s] ids, float[b,p,8] held {inputs})
            => (float[] y, float[b,t,8] grown {outputs}) {{
            e = Gather(table, ids)  new = Shape<start=1>(ids)  seen = Shape<start=1, end=2>(held)
            {mix}  k = MatMul(x, w)  grown = Concat<axis=1>(held, k)  sums = CumSum(grown, one)
            own = Slice(sums, seen, end, at1)  z = MatMul(own, v)  {head} }}""",
        table=(200, 8),
        w=(8, 8),
        v=(8, 5),
        **_SMALL_NUMBERS,
        **weights,
    )


def with_an_offset():
    mix = """count = Squeeze(new)  stop = Add(n, count)  places = Range(n, stop, one)
        found = Gather(table, places)  x = Add(e, found)"""
    return summing(mix, ", int64 n")


def grouped(past="past", head_size=16, attributes="", counted=True, project=None, **weights):
    """Two layers of GroupQueryAttention. Unless they are `counted` from a mask, lengths are fed."""
    cache = f"float[batch,1,{past},{head_size}]"
    names = [f"{kind}{k}" for k in range(2) for kind in "kv"]
    pasts = ", ".join(f"{cache} old_{name}" for name in names)
    presents = ", ".join(f"float[?,?,?,?] out_{name}" for name in names)
    lengths = "int64[batch,total] valid" if counted else "int32[batch] last, int32 total"
    counting = """count = ReduceSum<keepdims=0>(valid, at1)  less = Sub(count, at1)
        last = Cast<to=6>(less)  most = ReduceMax<keepdims=0>(count)  total = Cast<to=6>(most)"""
    layers = "".join(
        f"""
        {(project or "all# = MatMul(x#, w#)").replace("#", str(k))}
        q{k}, k{k}, v{k} = Split<axis=-1>(all{k}, widths)
        x{k + 1}, out_k{k}, out_v{k} = com.microsoft.GroupQueryAttention
            <num_heads=2, kv_num_heads=1 {attributes}>
            (q{k}, k{k}, v{k}, old_k{k}, old_v{k}, last, total)"""
        for k in range(2)
    )
    return parse(
        f"""g (float[batch,seq,32] x0, {lengths}, {pasts}) => (float[batch,seq,32] y, {presents}) {{
            {counting if counted else ""} {layers}  y = Identity(x2) }}""",
        '"": 21, "com.microsoft": 1',
        **{"w0": (32, 64), "w1": (32, 64)} | weights,
        widths=np.int64([32, 16, 16]),
        at1=np.int64([1]),
    )


def windowed(window):
    return grouped(
        head_size="d", attributes=f", local_window_size={window}, sliding_window_cache=1"
    )


def dequantised():
    steps = {f"w{k}": np.int8(normal(32, 64, seed=k) * 20) for k in range(2)}
    project = "f# = DequantizeLinear(w#, scale)  all# = MatMul(x#, f#)"
    return grouped(head_size="d", project=project, scale=np.float32(0.01), **steps)


def _attention(inputs, outputs, update, opset=21, **weights):
    """Two layers on one token at a time. `update` makes keys# from old# and k#."""
    layers = "".join(
        f"""
        k# = MatMul(x#, w#)  {update}  t# = Transpose<perm=[0,2,1]>(keys#)  s# = MatMul(k#, t#)
        m# = Add(s#, bias)  p# = Softmax(m#)  x{k + 1} = MatMul(p#, keys#)""".replace("#", str(k))
        for k in range(2)
    )
    return parse(
        f"""g (float[1,1,8] x0, {inputs}) => (float[1,1,8] y, {outputs}) {{
            {layers}  y = Identity(x2) }}""",
        f'"": {opset}',
        w0=(8, 8),
        w1=(8, 8),
        **weights,
    )


def scattered():
    """A static decoder that writes each token into its place."""
    return _attention(
        "float[1,1,12] bias, int64[1] place, float[1,12,8] old0, float[1,12,8] old1",
        "float[1,12,8] keys0, float[1,12,8] keys1",
        "spread# = Expand(place, row)  keys# = ScatterElements<axis=1>(old#, spread#, k#)",
        row=np.int64([1, 1, 8]),
    )


def for_an_npu():
    """A static decoder that gives back only the new token's rows."""
    return _attention(
        "float[1,1,12] bias, float[1,11,8] old0, float[1,11,8] old1",
        "float[1,1,8] k0, float[1,1,8] k1",
        "keys# = Concat<axis=1>(old#, k#)",
    )


def growing():
    """What the two static decoders compute, with no padding."""
    return _attention(
        "float[1,1,t] bias, float[1,p,8] old0, float[1,p,8] old1",
        "float[1,t,8] keys0, float[1,t,8] keys1",
        "keys# = Concat<axis=1>(old#, k#)",
    )


def convolving():
    return parse(
        """g (float[b,4,s] x, float[b,4,2] before) => (float[b,4,s] y, float[b,4,2] after) {
            h = Conv(x, mix)  joined = Concat<axis=2>(before, h)
            after = Slice(joined, last_two, end, at2)  y = Conv(joined, w) }""",
        mix=(4, 4, 1),
        w=(4, 4, 3),
        last_two=np.int64([-2]),
        **_SMALL_NUMBERS,
    )


def recurrent(**default):
    return parse(
        """g (float[s,1,4] x, float[1,1,4] h) => (float[s,1,1,4] y, float[1,1,4] hn) {
            e = MatMul(x, mix)  y, hn = GRU<hidden_size=4>(e, w, r, "", "", h) }""",
        mix=(4, 4),
        w=(1, 12, 4),
        r=(1, 12, 4),
        **default,
    )
