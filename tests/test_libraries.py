"""Tiny diffusers and transformers models, built from a seed and run as users run them."""

import pytest

import torch

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

DECODER = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5, "eos_token_id": None}


def test_a_saved_diffusion_pipeline_paints_the_same_image(tmp_path, expect):
    unet = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    diffusers.DDPMPipeline(torch.compile(unet, backend="eager"), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    pipeline = diffusers.DDPMPipeline.from_pretrained(tmp_path)
    images = pipeline(num_inference_steps=2, generator=torch.Generator().manual_seed(1), output_type="np").images
    expect(images.tolist(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_generate_gives_the_same_tokens(kind, expect):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **DECODER)).eval()
    prompt = torch.tensor([[3, 14, 15]])
    for options in ({}, {"cache_implementation": "static"}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
        expect(model.generate(prompt, max_new_tokens=4, **options))


def test_t5_encodes_a_padded_batch(expect):
    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    tokens = torch.tensor([[5, 6, 7, 1], [8, 1, 0, 0]])
    with torch.no_grad():
        hidden = transformers.T5EncoderModel(config).eval()(tokens, attention_mask=tokens != 0).last_hidden_state
    expect(hidden, rtol=1e-4, atol=1e-5)
