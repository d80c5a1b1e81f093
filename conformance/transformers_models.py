"""Shrinks the default configuration of any transformers model type, and guesses inputs for one forward pass."""

import inspect
from typing import Any

import transformers
from diffusers_models import noise

import torch

VOCABULARY, DEPTH = 99, 2
_SIZES = {
    32: "hidden_size d_model n_embd embed_dim embedding_size dim emb_dim word_embed_proj_dim projection_dim "
    "pooler_hidden_size image_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts rotary_dim",
    2: "num_experts_per_tok",
    8: "head_dim d_kv patch_size",
    VOCABULARY: "vocab_size",
}
_LAYER_COUNTS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers".split()
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(_LAYER_COUNTS, DEPTH)


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    depths = [settings[name] for name in _LAYER_COUNTS if isinstance(settings.get(name), int)]
    small: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            value = _shrunk(value)
        elif isinstance(value, list) and "layer" in name and len(value) in depths:
            value = [value[0], value[-1]]  # one setting for each layer
        elif name == "num_key_value_heads" and isinstance(value, int):
            value = 4 if value == settings.get("num_attention_heads") else 2
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            value = value if value < VOCABULARY else VOCABULARY - 1
        elif name in _SMALL and type(value) is int:
            value = min(value, _SMALL[name])
        small[name] = value
    return small


def model_types() -> list[str]:
    return sorted(transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES)


def build(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    return transformers.AutoModel.from_config(kind.from_dict(_shrunk(kind().to_dict())))


def inputs_for(model: Any) -> dict[str, Any]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    tokens = torch.arange(14).reshape(2, 7) * 5 + 4
    vision = getattr(config, "vision_config", config)
    side = size if isinstance(size := getattr(vision, "image_size", None), int) else 32
    inputs: dict[str, Any] = {}
    if "input_ids" in accepted:
        inputs |= {"input_ids": tokens, "attention_mask": (tokens < 60).long()}
    if "pixel_values" in accepted and ("input_ids" not in accepted or hasattr(model, "get_text_features")):
        inputs["pixel_values"] = noise(2, getattr(vision, "num_channels", 3), side, side)
    if "input_values" in accepted and not inputs:
        inputs["input_values"] = noise(2, 1600)
    if "input_features" in accepted and not inputs:
        inputs["input_features"] = noise(2, config.num_mel_bins, 2 * config.max_source_positions)
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens[:, :3]
    return {name: value for name, value in inputs.items() if name in accepted}
