"""Full-size models without weights, and single ops at their sizes.

Each function returns a module or a function, and a function that calls it for one step.
"""

import torch
from torch.nn import functional


def _empty(make, dtype):
    with torch.device("meta"):
        model = make()
    return model.to(dtype).to_empty(device="cuda").eval()


def _values(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="cuda")


def flux(layers=19, single_layers=38):
    from diffusers import FluxTransformer2DModel

    kind = torch.bfloat16
    model = _empty(lambda: FluxTransformer2DModel(num_layers=layers, num_single_layers=single_layers), kind)
    shapes = (1, 4096, 64), (1, 512, 4096), (1, 768), (1,), (4096, 3), (512, 3)
    given = [_values(*shape, dtype=kind) for shape in shapes]
    return model, lambda call: call(*given, return_dict=False)[0]


def sdxl():
    from diffusers import UNet2DConditionModel

    kind, attending = torch.float16, "CrossAttn{}Block2D"
    settings = {
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", *[attending.format("Down")] * 2),
        "up_block_types": (*[attending.format("Up")] * 2, "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    }
    model = _empty(lambda: UNet2DConditionModel(**settings), kind)
    given = _values(2, 4, 128, 128, dtype=kind), _values(dtype=torch.float32), _values(2, 77, 2048, dtype=kind)
    added = {"text_embeds": _values(2, 1280, dtype=kind), "time_ids": _values(2, 6, dtype=kind)}
    return model, lambda call: call(*given, added_cond_kwargs=added, return_dict=False)[0]


def vae(kind=torch.float16):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    model = _empty(lambda: AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks), kind)
    latents = _values(1, 4, 128, 128, dtype=kind)
    return model.decoder, lambda call: call(latents)


def vae32():
    return vae(torch.float32)


def wan_vae():
    from diffusers import AutoencoderKLWan

    model, latents = _empty(AutoencoderKLWan, torch.float32), _values(1, 16, 3, 90, 160, dtype=torch.float32)
    return model.decode, lambda call: call(latents).sample


def llama():
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192
    )
    model, cache = _empty(lambda: LlamaForCausalLM(config), torch.bfloat16), DynamicCache(config=config)
    for layer in range(config.num_hidden_layers):
        cache.update(*[_values(1, 8, 1024, 128, dtype=torch.bfloat16) for _ in "kv"], layer)
    token = _values(1, 1, dtype=torch.int64)
    return model, lambda call: call(token, past_key_values=cache).logits


def llama_static():
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192
    )
    model, cache = (
        _empty(lambda: LlamaForCausalLM(config), torch.bfloat16),
        StaticCache(config=config, max_cache_len=1024),
    )
    model(token := _values(1, 1, dtype=torch.int64), past_key_values=cache)
    return model, lambda call: call(token, past_key_values=cache).logits


def flux_fp8():
    model, step = flux()
    model.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn, compute_dtype=torch.bfloat16)
    return model, step


def flux_lora():
    """A training step of rank-16 adapters on the attention's projections, at 512x512."""
    from peft import LoraConfig

    model, _ = flux()
    model.requires_grad_(False).add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    optimiser = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    shapes = (1, 1024, 64), (1, 512, 4096), (1, 768), (1,), (1024, 3), (512, 3)
    given = [_values(*shape, dtype=torch.bfloat16) for shape in shapes]

    @torch.enable_grad()
    def step(call):
        functional.mse_loss(call(*given, return_dict=False)[0].float(), given[0].float()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return model.train(), step


def _op(function, *shapes, dtype=torch.bfloat16):
    given = [_values(*shape, dtype=dtype) for shape in shapes]
    return function, lambda call: call(*given)


def linear():
    return _op(functional.linear, (4608, 3072), (3072, 3072), (3072,))


def linear_160():
    return _op(functional.linear, (2048, 1280), (1280, 1280), (1280,), dtype=torch.float16)


def linear_backward():
    return _op(torch.matmul, (4608, 3072), (3072, 3072))


def gemv():
    return _op(functional.linear, (1, 4096), (14336, 4096))


def quantised_gemv():
    """By GGUF's Q4_0: 32 values share a scale, and two a byte."""
    blocks, x = _values(14336 * 128, 18, dtype=torch.uint8), _values(1, 4096, dtype=torch.float16)
    shifts = _values(2, 1, dtype=torch.uint8)

    def multiply():
        codes = ((blocks[:, None, 2:] >> shifts) & 15).view(-1, 32).to(torch.int8) - 8
        return functional.linear(x, (blocks[:, :2].view(torch.float16) * codes).view(14336, -1))

    return multiply, lambda call: call()


def softmax():
    return _op(lambda x: x.softmax(-1), (4096, 4096), dtype=torch.float32)


def rotary():
    from diffusers.models.embeddings import apply_rotary_emb

    x, angles = _values(1, 4608, 24, 128, dtype=torch.bfloat16), _values(2, 4608, 128, dtype=torch.float32).unbind()
    return apply_rotary_emb, lambda call: call(x, angles, sequence_dim=1)


def convolution():
    layer = _empty(lambda: torch.nn.Conv2d(320, 320, 3, padding=1), torch.float16)
    return _op(layer, (2, 320, 128, 128), dtype=torch.float16)


def attention_128():
    return _op(functional.scaled_dot_product_attention, *[(1, 24, 4608, 128)] * 3)


def attention_64():
    return _op(functional.scaled_dot_product_attention, *[(2, 10, 4096, 64)] * 3, dtype=torch.float16)


def attention_backward():
    given = [_values(1, 24, 4608, 128, dtype=torch.bfloat16).requires_grad_() for _ in "qkv"]
    with torch.enable_grad():
        out, gradient = functional.scaled_dot_product_attention(*given), torch.empty_like(given[0])
    return torch.autograd.grad, lambda call: call(out, given, gradient, retain_graph=True)


def layer_norm():
    return _op(lambda x: functional.layer_norm(x, (3072,)), (4608, 3072))


def group_norm():
    return _op(lambda x, *affine: functional.group_norm(x, 32, *affine), (2, 320, 128, 128), (320,), (320,))


def gated_residual():
    return _op(lambda x, y, gate: x + gate * y, (4608, 3072), (4608, 3072), (3072,))


def gelu():
    return _op(lambda x: functional.gelu(x, approximate="tanh"), (4608, 12288))
