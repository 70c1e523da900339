"""Tiny models with random weights, as today's torch exports them:

    python -m tests.models.recent DIR [NAME...]

Each is written to DIR/NAME/model.onnx. It needs torch, transformers 5, diffusers and onnxscript.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def _export(forward, module, inputs, path, **options):
    import torch

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.m = module

        def forward(self, *arguments):
            return forward(*arguments)

    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        arguments = tuple(inputs.values())
        torch.onnx.export(Wrapped().eval(), arguments, path, input_names=[*inputs], **options)


def static_llama(path):
    """Its caches have a fixed length, and each step writes one token into them."""
    import torch
    import transformers

    layers, room = 4, 32
    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).eval()

    class Cache(transformers.DynamicCache):
        def update(self, keys, values, layer, *_, **__):
            for k, new in enumerate((keys, values), 2 * layer):
                self.tensors[k] = self.tensors[k].index_copy(2, self.position, new)
            return self.tensors[2 * layer : 2 * layer + 2]

    def forward(ids, position, *tensors):
        cache = Cache()
        cache.tensors, cache.position = list(tensors), position
        mask = (torch.arange(room) <= position)[None, None, None]
        logits = model(ids, mask, position[None], cache).logits
        return logits, *cache.tensors

    names = [f"{kind}_cache.{layer}" for layer in range(layers) for kind in ("key", "value")]
    inputs = {"input_ids": torch.tensor([[5]]), "cache_position": torch.tensor([3])}
    inputs |= {name: torch.zeros(1, 2, room, 8) for name in names}
    outputs = ["logits", *(f"updated_{name}" for name in names)]
    _export(forward, model, inputs, path, output_names=outputs, opset_version=24)


def qwen_vision(path):
    """Its grid says how the patches lie, so the grid's product must be their number."""
    import torch
    import transformers
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    config = transformers.Qwen2_5_VLVisionConfig(
        depth=4, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=32, patch_size=2
    )
    config._attn_implementation = "eager"
    model = qwen.Qwen2_5_VisionTransformerPretrainedModel(config).eval()
    frequencies = 1 / 100 ** torch.linspace(0, 1, 4)

    def forward(patches, grid):
        """transformers turns the grid into Python numbers, which an export cannot follow."""
        frames, height, width = grid[0]
        rows = torch.arange(height)[:, None].expand(height, width)
        columns = torch.arange(width)[None].expand(height, width)
        places = torch.stack([rows, columns], -1).reshape(height // 2, 2, width // 2, 2, 2)
        places = places.transpose(1, 2).reshape(-1, 2).repeat(frames, 1)
        angles = (places[..., None] * frequencies).flatten(1).repeat(1, 2)[:, None]
        hidden = model.patch_embed(patches)
        for block in model.blocks:
            qkv = block.attn.qkv(block.norm1(hidden)).reshape(hidden.shape[0], 3, 2, -1)
            queries, keys, values = qkv.unbind(1)
            turned = (
                x * angles.cos() + qwen.rotate_half(x) * angles.sin() for x in (queries, keys)
            )
            heads = [x.transpose(0, 1)[None] for x in (*turned, values)]
            mixed = torch.nn.functional.scaled_dot_product_attention(*heads)[0]
            hidden = hidden + block.attn.proj(mixed.transpose(0, 1).flatten(1))
            hidden = hidden + block.mlp(block.norm2(hidden))
        return model.merger(hidden)

    inputs = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    axes = {"pixel_values": {0: "num_patches"}, "image_features": {0: "num_tokens"}}
    options = {"output_names": ["image_features"], "dynamic_axes": axes, "dynamo": False}
    _export(forward, model, inputs, path, **options)


def sam(path):
    import torch
    import transformers

    vision = {
        **dict.fromkeys(["hidden_size", "output_channels", "mlp_dim"], 32),
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "image_size": 64,
        "patch_size": 8,
        "window_size": 3,
        "global_attn_indexes": [1, 3],
        "num_pos_feats": 16,
        "initializer_range": 0.1,
    }
    prompt = {"hidden_size": 32, "image_size": 64, "patch_size": 8}
    decoder = {
        "hidden_size": 32,
        "mlp_dim": 48,
        "num_attention_heads": 2,
        "iou_head_hidden_dim": 32,
    }
    config = transformers.SamConfig(
        vision_config=vision, prompt_encoder_config=prompt, mask_decoder_config=decoder
    )
    model = transformers.SamModel(config).eval()

    def forward(image, points, labels):
        found = model(image, points, labels)
        return found.pred_masks, found.iou_scores

    inputs = {
        "pixel_values": torch.randn(1, 3, 64, 64),
        "input_points": 60 * torch.rand(1, 1, 2, 2),
    }
    inputs["input_labels"] = torch.ones(1, 1, 2, dtype=torch.int64)
    _export(forward, model, inputs, path, output_names=["masks", "scores"])


def flux(path):
    import diffusers
    import torch

    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=3,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=24,
        pooled_projection_dim=20,
        axes_dims_rope=(4, 4, 8),
    ).eval()
    inputs = {
        "hidden_states": torch.randn(1, 16, 4),
        "encoder_hidden_states": torch.randn(1, 7, 24),
        "pooled_projections": torch.randn(1, 20),
        "timestep": torch.ones(1),
        "img_ids": torch.randn(16, 3),
        "txt_ids": torch.randn(7, 3),
    }
    _export(lambda *given: model(*given).sample, model, inputs, path, output_names=["out_sample"])


MODELS = {make.__name__: make for make in (static_llama, qwen_vision, sam, flux)}

if __name__ == "__main__":
    import torch

    destination, *names = sys.argv[1:]
    for name in names or MODELS:
        torch.manual_seed(0)
        MODELS[name](Path(destination, name, "model.onnx"))
