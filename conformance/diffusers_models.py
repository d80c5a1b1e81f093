"""Tiny configurations of diffusers' model classes, with inputs for one forward pass."""

from typing import Any

import numpy as np

import torch


def noise(*shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def _ids(count: int, axes: int) -> torch.Tensor:
    return torch.arange(float(count * axes)).reshape(count, axes) % 5


def _blocks(down: str, up: str, plain_down: str, plain_up: str, **rest: Any) -> dict[str, Any]:
    return {"down_block_types": (down, plain_down), "up_block_types": (plain_up, up), **rest}


def cases() -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """By class name: the constructor's arguments, and `forward`'s."""
    return _unets() | _autoencoders() | _image_transformers() | _sequence_transformers()


def _unets() -> dict[str, Any]:
    widths = dict(block_out_channels=(32, 32), layers_per_block=1)
    attends = dict(widths, cross_attention_dim=8)
    image = dict(sample=noise(1, 4, 8, 8), timestep=torch.tensor([7]))
    prompted = dict(image, encoder_hidden_states=noise(1, 5, 8))
    video = dict(prompted, sample=noise(1, 4, 2, 8, 8))
    flat = _blocks("CrossAttnDownBlock2D", "CrossAttnUpBlock2D", "DownBlock2D", "UpBlock2D", **attends)

    def family(name: str, **rest: Any) -> dict[str, Any]:
        kinds = (f"{kind}Block{name}" for kind in ("CrossAttnDown", "CrossAttnUp", "Down", "Up"))
        return _blocks(*kinds, **attends, **rest)

    return {
        "UNet1DModel": (dict(extra_in_channels=64), dict(sample=noise(1, 2, 32), timestep=torch.tensor([0.3]))),
        "UNet2DModel": (
            _blocks("AttnDownBlock2D", "AttnUpBlock2D", "DownBlock2D", "UpBlock2D", in_channels=4, **widths),
            image,
        ),
        "UNet2DConditionModel": (flat, prompted),
        "UNet3DConditionModel": (family("3D", attention_head_dim=8), video),
        "UNetMotionModel": (family("Motion"), dict(video, encoder_hidden_states=noise(2, 5, 8))),
        "UNetSpatioTemporalConditionModel": (
            family("SpatioTemporal", num_attention_heads=(2, 2)),
            dict(prompted, sample=noise(1, 2, 8, 8, 8), added_time_ids=noise(1, 3)),
        ),
        "ControlNetModel": (
            dict(attends, down_block_types=flat["down_block_types"], conditioning_embedding_out_channels=(4, 8)),
            dict(prompted, controlnet_cond=noise(1, 3, 16, 16)),
        ),
        "T2IAdapter": (dict(channels=[8, 16], downscale_factor=2), dict(x=noise(1, 3, 12, 12))),
    }


def _autoencoders() -> dict[str, Any]:
    image, video = dict(sample=noise(1, 3, 16, 16)), dict(sample=noise(1, 3, 5, 16, 16))
    encoder = dict(down_block_types=("DownEncoderBlock2D",) * 2, block_out_channels=(32, 32), layers_per_block=1)
    both = dict(encoder, up_block_types=("UpDecoderBlock2D",) * 2)
    four = dict(block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2, latent_channels=4)
    wan = dict(base_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1)

    def halves(**settings: Any) -> dict[str, Any]:
        return {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in settings.items()}

    return {
        "AutoencoderKL": (both, image),
        "AutoencoderKLFlux2": (both, image),
        "AutoencoderKLTemporalDecoder": (encoder, dict(sample=noise(2, 3, 8, 8), num_frames=2)),
        "AsymmetricAutoencoderKL": ({}, dict(image, mask=(noise(1, 1, 16, 16) > 0).float())),
        "VQModel": (both, image),
        "AutoencoderTiny": (halves(block_out_channels=(8,) * 4), image),
        "AutoencoderDC": (
            halves(block_out_channels=(8, 16), layers_per_block=(1, 1), qkv_multiscales=((), (5,)))
            | halves(block_types=("ResBlock", "EfficientViTBlock"))
            | dict(latent_channels=4, attention_head_dim=4),
            image,
        ),
        "AutoencoderOobleck": (
            dict(encoder_hidden_size=8, downsampling_ratios=[2, 4], channel_multiples=[1, 2], decoder_channels=8)
            | dict(decoder_input_channels=4),
            dict(sample=noise(1, 2, 24)),
        ),
        "AutoencoderKLCogVideoX": (four, video),
        "AutoencoderKLHunyuanVideo": (four, video),
        "AutoencoderKLWan": (wan, video),
        "AutoencoderKLQwenImage": (wan, video),
        "AutoencoderKLLTXVideo": (
            dict(latent_channels=8, block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 4, patch_size=1)
            | dict(layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 5),
            dict(sample=noise(1, 3, 9, 16, 16)),
        ),
        "AutoencoderKLMochi": (
            halves(block_out_channels=(32,) * 4) | dict(layers_per_block=(1,) * 5),
            dict(sample=noise(1, 3, 7, 16, 16)),
        ),
    }


HEADS = dict(num_attention_heads=2, attention_head_dim=8)
SMALL = dict(HEADS, num_layers=2, in_channels=4)


def _prompted(*shape: int, masked: bool = False, **rest: Any) -> dict[str, Any]:
    inputs = dict(hidden_states=noise(*shape), encoder_hidden_states=noise(1, 5, 16), timestep=torch.tensor([0.7]))
    return inputs | rest | (dict(encoder_attention_mask=torch.tensor([[True] * 4 + [False]])) if masked else {})


def _image_transformers() -> dict[str, Any]:
    image, masked = _prompted(1, 4, 8, 8), _prompted(1, 4, 8, 8, masked=True)
    pooled = dict(pooled_projections=noise(1, 8))
    tokens = _prompted(1, 6, 4, img_ids=_ids(6, 3), txt_ids=_ids(5, 3))
    joint = dict(SMALL, joint_attention_dim=16)
    sd3 = dict(joint, sample_size=8, caption_projection_dim=16, pooled_projection_dim=8, out_channels=4)
    rotary = dict(joint, num_single_layers=1, axes_dims_rope=(2, 2, 4))
    flux = dict(rotary, pooled_projection_dim=8)
    cogview = dict(SMALL, text_embed_dim=16, time_embed_dim=8, condition_dim=4, pos_embed_max_size=8, sample_size=8)
    sizes = dict(image, original_size=_ids(1, 2), target_size=_ids(1, 2), crop_coords=_ids(1, 2))
    return {
        "DiTTransformer2DModel": (
            dict(SMALL, sample_size=8),
            dict(hidden_states=noise(1, 4, 8, 8), timestep=torch.tensor([7]), class_labels=torch.tensor([3])),
        ),
        "PixArtTransformer2DModel": (dict(SMALL, sample_size=8, cross_attention_dim=16), masked),
        "SD3Transformer2DModel": (sd3, image | pooled),
        "SD3ControlNetModel": (sd3, dict(image, controlnet_cond=noise(1, 4, 8, 8), **pooled)),
        "FluxTransformer2DModel": (flux, tokens | pooled),
        "FluxControlNetModel": (flux, dict(tokens, controlnet_cond=noise(1, 6, 4), **pooled)),
        "Flux2Transformer2DModel": (rotary, dict(tokens, guidance=torch.tensor([0.4]))),
        "ChromaTransformer2DModel": (dict(rotary, approximator_hidden_dim=16, approximator_layers=1), tokens),
        "QwenImageTransformer2DModel": (
            dict(joint, axes_dims_rope=(2, 2, 4)),
            _prompted(1, 6, 4, img_shapes=[(1, 2, 3)]),
        ),
        "AuraFlowTransformer2DModel": (
            dict(HEADS, num_mmdit_layers=1, num_single_dit_layers=1, joint_attention_dim=16, caption_projection_dim=16),
            image,
        ),
        "SanaTransformer2DModel": (
            dict(SMALL, num_cross_attention_heads=2, cross_attention_head_dim=8, cross_attention_dim=16)
            | dict(caption_channels=16),
            masked,
        ),
        "Lumina2Transformer2DModel": (
            dict(in_channels=4, hidden_size=16, num_layers=1, num_attention_heads=2, num_kv_heads=1, multiple_of=8)
            | dict(axes_dim_rope=(2, 2, 4), cap_feat_dim=16),
            masked,
        ),
        "ZImageTransformer2DModel": (
            dict(in_channels=4, dim=16, n_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=16, axes_dims=[2, 2, 4]),
            dict(x=[noise(4, 1, 8, 8)], t=torch.tensor([0.7]), cap_feats=[noise(5, 16)]),
        ),
        "CogView3PlusTransformer2DModel": (cogview, sizes),
        "CogView4Transformer2DModel": (cogview, sizes),
        "PriorTransformer": (
            dict(HEADS, num_layers=1, embedding_dim=16, num_embeddings=5),
            _prompted(1, 16, proj_embedding=noise(1, 16), attention_mask=torch.ones(1, 5)),
        ),
    }


def _sequence_transformers() -> dict[str, Any]:
    masked = _prompted(1, 4, 2, 8, 8, masked=True)
    captioned = dict(SMALL, cross_attention_dim=16, caption_channels=16)
    return {
        "CogVideoXTransformer3DModel": (
            dict(SMALL, text_embed_dim=16, time_embed_dim=8, sample_width=8, sample_height=8, sample_frames=5)
            | dict(max_text_seq_length=5),
            _prompted(1, 2, 4, 8, 8),
        ),
        "WanTransformer3DModel": (dict(SMALL, text_dim=16, ffn_dim=24), _prompted(1, 4, 2, 8, 8)),
        "LTXVideoTransformer3DModel": (captioned, _prompted(1, 12, 4, masked=True, num_frames=2, height=2, width=3)),
        "MochiTransformer3DModel": (dict(SMALL, pooled_projection_dim=16, text_embed_dim=16, time_embed_dim=8), masked),
        "HunyuanVideoTransformer3DModel": (
            dict(SMALL, num_single_layers=1, text_embed_dim=16, pooled_projection_dim=8, rope_axes_dim=(2, 2, 4)),
            dict(masked, pooled_projections=noise(1, 8), guidance=torch.tensor([4.0])),
        ),
        "LatteTransformer3DModel": (
            dict(captioned, sample_size=8, patch_size=2, video_length=2, norm_type="ada_norm_single"),
            _prompted(1, 4, 2, 8, 8),
        ),
        "AllegroTransformer3DModel": (captioned, _prompted(1, 4, 2, 8, 8)),
        "StableAudioDiTModel": (
            dict(SMALL, num_key_value_attention_heads=1, out_channels=4, cross_attention_dim=8)
            | dict(global_states_input_dim=8, cross_attention_input_dim=16),
            _prompted(1, 4, 6, global_hidden_states=noise(1, 1, 8)),
        ),
    }
