"""Small models whose operators need CUDA kernels that a session must be set up for."""

import numpy as np

from ..support import normal, parse


def attention_twice(head, element="float", heads=4):
    """Two of ONNX's own Attention, with `x1` between them."""
    port, counts = f"{element}[b,s,{heads * head}]", f"<q_num_heads={heads}, kv_num_heads={heads}>"
    layers = " ".join(f"x{k + 1} = Attention{counts}(x{k}, x{k}, x{k})" for k in range(2))
    return parse(f"g ({port} x0) => ({port} x2) {{ {layers} }}", '"": 23', 11)


def prepacked(layers=2, width=256):
    """Products whose weights are in CUDA's own layout, with biases that a session would fuse."""
    sizes = f"<K={width}, N={width}, bits=4, block_size=32, weight_prepacked=1>"
    body, weights = [], {}
    for k in range(layers):
        body.append(f"y{k} = com.microsoft.MatMulNBits{sizes}(x{k}, w{k}, s{k})")
        body.append(f"x{k + 1} = Add(y{k}, b{k})")
        weights[f"w{k}"] = np.full((width, width // 32, 16), k, np.uint8)
        weights[f"s{k}"] = np.float16(normal(width, width // 32, seed=k))
        weights[f"b{k}"] = np.float16(normal(width, seed=k))
    port = f"float16[b,s,{width}]"
    text = f"g ({port} x0) => ({port} x{layers}) {{ {' '.join(body)} }}"
    return parse(text, '"": 21, "com.microsoft": 1', **weights)
