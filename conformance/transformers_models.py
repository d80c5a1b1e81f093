"""Shrinks the default configuration of any transformers model type, and guesses inputs for one forward pass."""

import inspect
from typing import Any

import transformers
from diffusers_models import noise

import torch

VOCABULARY, DEPTH = 99, 2


def _by_name(sizes: dict[int, str]) -> dict[str, int]:
    return {name: size for size, names in sizes.items() for name in names.split()}


_LAYERS = _by_name(
    {
        DEPTH: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth",
    }
)
_WIDTHS = _by_name(
    {
        32: "hidden_size d_model n_embd embed_dim embedding_size dim emb_dim word_embed_proj_dim projection_dim "
        "pooler_hidden_size projection_size attention_hidden_size out_hidden_size lru_width",
        4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
        "mamba_n_heads rotary_dim",
    }
)
_HEADS = _by_name({8: "head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim", 16: "mamba_d_head"})
_IMAGES = _by_name({32: "image_size", 8: "patch_size"})
_FREE = _by_name(
    {
        VOCABULARY: "vocab_size vocab_size_per_layer_input",
        48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size d_inner mlp_dim "
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank "
        "upsample_initial_channel decoder_hidden_size",
        8: "num_experts num_local_experts n_routed_experts num_filters",
        2: "num_experts_per_tok n_group num_frames",
        1: "topk_group first_k_dense_replace",
    }
)

VARIANTS = (
    _FREE | _IMAGES | _WIDTHS | _HEADS | _LAYERS,
    _FREE | _IMAGES | _WIDTHS | _HEADS,
    _FREE | _IMAGES | _WIDTHS | _LAYERS | {"hidden_size": 512},
    _FREE | _IMAGES | _LAYERS,
    _FREE | _LAYERS,
)
"""The most that each setting may be. Some models tie their sizes together, so each variant spares other ones."""


def _shrunk(settings: dict[str, Any], limits: dict[str, int]) -> dict[str, Any]:
    depths = [settings[name] for name in _LAYERS if isinstance(settings.get(name), int) and name in limits]
    small: dict[str, Any] = {}
    for name, value in settings.items():
        if depths and name in ("out_features", "out_indices", "stage_names", "per_layer_config"):
            continue  # they name layers
        if isinstance(value, dict) and "model_type" in value:
            value = _shrunk(value, limits)
        elif isinstance(value, list) and name in ("depths", "num_block_repeats"):
            value = [min(depth, 2) for depth in value]
        elif isinstance(value, list) and name == "hidden_sizes" and "hidden_size" in limits:
            value = [max(width // 8, 8) for width in value]
        elif isinstance(value, list) and "layer" in name and len(value) in depths:
            value = [value[0], value[-1]]  # one setting for each layer
        elif name == "num_key_value_heads" and isinstance(value, int) and "num_attention_heads" in limits:
            value = 4 if value == settings.get("num_attention_heads") else 2
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            value = min(value, VOCABULARY - 1)
        elif name in limits and type(value) is int:
            value = min(value, limits[name])
        small[name] = value
    return small


def model_types() -> list[str]:
    return sorted(transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES)


def build(model_type: str, limits: dict[str, int]) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    return transformers.AutoModel.from_config(kind.from_dict(_shrunk(kind().to_dict(), limits)))


def _first(config: Any, names: str, otherwise: int) -> int:
    sizes = (getattr(config, name, None) for name in names.split())
    return next((size for size in sizes if isinstance(size, int)), otherwise)


def inputs_for(model: Any) -> dict[str, Any]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    tokens = torch.arange(14).reshape(2, 7) * 5 + 4
    vision = getattr(config, "vision_config", config)
    side, channels = _first(vision, "image_size", 64), _first(vision, "num_channels", 3)
    needs_pixels = "pixel_values" in accepted and accepted["pixel_values"].default is inspect.Parameter.empty
    inputs: dict[str, Any] = {}
    if "input_ids" in accepted:
        inputs |= {"input_ids": tokens, "attention_mask": (tokens < 60).long()}
    if "grid_thw" in accepted:
        patch = 3 * _first(config, "temporal_patch_size", 1) * config.patch_size**2
        inputs |= {next(iter(accepted)): noise(24, patch), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
    elif needs_pixels or ("pixel_values" in accepted and (not inputs or hasattr(model, "get_text_features"))):
        frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
        inputs["pixel_values"] = noise(2, *frames, channels, side, side)
    if "input_values" in accepted and not inputs:
        inputs["input_values"] = noise(2, 1, 1600) if hasattr(model, "decode") else noise(2, 1600)
    if "input_features" in accepted and not inputs:
        bins = _first(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel", 80)
        frames_last = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
        inputs["input_features"] = (
            noise(2, bins, 2 * config.max_source_positions) if frames_last else noise(2, 48, bins)
        )
    if "past_values" in accepted and not inputs:
        inputs["past_values"] = noise(2, config.context_length, config.num_input_channels)
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens[:, :3]
    return {name: value for name, value in inputs.items() if name in accepted}
