"""Plain PyTorch workloads for speed.py.

Each takes a device and returns `step(i)`: one unit of work on inputs that depend on `i`,
ending in a numpy array, so that a lazy backend has to finish the work.
"""

from collections.abc import Callable

import numpy as np

import torch

Step = Callable[[int], np.ndarray]
DDPM = "google/ddpm-cifar10-32"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT, RESNET = "google/vit-base-patch16-224", "microsoft/resnet-50"


def noise(seed: int, *shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.RandomState(seed).randn(*shape).astype("float32"))


def host(x: torch.Tensor) -> np.ndarray:
    return x.detach().float().cpu().numpy()


def ddpm_pipeline(device: str) -> Step:
    """Ten DDIM steps of a pretrained UNet, four images."""
    from diffusers import DDIMPipeline

    pipe = DDIMPipeline.from_pretrained(DDPM).to(device)
    pipe.set_progress_bar_config(disable=True)
    return lambda i: pipe(4, torch.Generator().manual_seed(i), num_inference_steps=10, output_type="np").images


def sd15_unet(device: str) -> Step:
    """One guided step of Stable Diffusion 1.5's UNet (860M random parameters) at 256 px."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(cross_attention_dim=768).eval().to(device)
    text = noise(0, 2, 77, 768).to(device)
    return torch.no_grad()(lambda i: host(unet(noise(i, 2, 4, 32, 32).to(device), 900 - i, text).sample))


def sd15_autoencoder(device: str) -> torch.nn.Module:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).eval().to(device)


def sd15_vae(device: str) -> Step:
    """Stable Diffusion 1.5's VAE decoder (random parameters) to 192 px."""
    vae = sd15_autoencoder(device)
    return torch.no_grad()(lambda i: host(vae.decode(noise(i, 1, 4, 24, 24).to(device)).sample))


def sd15_vae_compiled(device: str) -> Step:
    """The same decoder under torch.compile."""
    decode = torch.compile(sd15_autoencoder(device).decode, mode="reduce-overhead", dynamic=False)
    return torch.no_grad()(lambda i: host(decode(noise(i, 1, 4, 24, 24).to(device)).sample))


def wan_vae(device: str) -> Step:
    """Wan's video decoder (random parameters) to five frames of 96 px."""
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan().eval().to(device)
    return torch.no_grad()(lambda i: host(vae.decode(noise(i, 1, 16, 2, 12, 12).to(device)).sample))


def flux_bf16(device: str) -> Step:
    """One double and one single Flux block at half width in bfloat16, 320 tokens."""
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=12)
    model = model.eval().to(device, torch.bfloat16)

    def put(x: torch.Tensor) -> torch.Tensor:
        return x.to(device, torch.bfloat16)

    text, pooled, time = put(noise(0, 1, 64, 4096)), put(noise(1, 1, 768)), put(torch.tensor([0.5]))
    ids = torch.arange(320.0)[:, None].repeat(1, 3).to(device) % 16
    return torch.no_grad()(
        lambda i: host(model(put(noise(i, 1, 256, 64)), text, pooled, time, ids[64:], ids[:64]).sample)
    )


def _generate(device: str, dtype: torch.dtype, compiled: bool = False) -> Step:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype).to(device)
    if compiled:
        model.generation_config.cache_implementation = "static"
        model.forward = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)

    def step(i: int) -> np.ndarray:
        inputs = tokenizer("Once upon a time there was a" + " very" * i + " old", return_tensors="pt").to(device)
        out = model.generate(
            **inputs, do_sample=False, max_length=48, min_length=48, output_logits=True, return_dict_in_generate=True
        )
        # In lower precision greedy text may fork on a rounding, so compare the first token's top logits instead.
        return host(out.sequences if dtype == torch.float32 else out.logits[0].topk(64).values)

    return step


def llm_fp32(device: str) -> Step:
    """Greedy text to 48 tokens with a growing key-value cache and a new prompt length each call."""
    return _generate(device, torch.float32)


def llm_bf16(device: str) -> Step:
    """The same in the checkpoint's own bfloat16."""
    return _generate(device, torch.bfloat16)


def llm_compiled(device: str) -> Step:
    """The same in float32 with a static cache under torch.compile."""
    return _generate(device, torch.float32, compiled=True)


def minilm(device: str) -> Step:
    """Sentence embeddings for 16 rows, with another sequence length each call."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").to(device)

    def step(i: int) -> np.ndarray:
        ids = torch.from_numpy(np.random.RandomState(i).randint(1000, 20000, (16, 120 + i))).to(device)
        return host(model(ids).last_hidden_state.mean(1))

    return torch.no_grad()(step)


def small_ops(device: str) -> Step:
    """Per-operation overhead: 500 scheduler steps on 256 numbers, always on the CPU."""
    from diffusers import DPMSolverMultistepScheduler

    scheduler = DPMSolverMultistepScheduler()

    def step(i: int) -> np.ndarray:
        scheduler.set_timesteps(500)
        x = noise(i, 1, 4, 8, 8)
        for t in scheduler.timesteps:
            x = scheduler.step(torch.tanh(x), t, x).prev_sample
        return host(x)

    return step


def train_step(device: str) -> Step:
    """Forward, backward and AdamW on the pretrained DDPM UNet, batch of four."""
    from diffusers import UNet2DModel

    unet = UNet2DModel.from_pretrained(DDPM).to(device).train()
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-5)

    def step(i: int) -> np.ndarray:
        x, target = noise(i, 4, 3, 32, 32).to(device), noise(i + 99, 4, 3, 32, 32).to(device)
        loss = torch.nn.functional.mse_loss(unet(x, 500).sample, target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return np.append(host(loss), host(unet.conv_in.weight).ravel())

    return step


def _classify(name: str, device: str, images: int) -> Step:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name).to(device)
    return torch.no_grad()(lambda i: host(model(noise(i, images, 3, 224, 224).to(device)).logits))


def vit(device: str) -> Step:
    """ViT-base on two images."""
    return _classify(VIT, device, 2)


def resnet(device: str) -> Step:
    """ResNet-50 on four images."""
    return _classify(RESNET, device, 4)


def mobilenet(device: str) -> Step:
    """MobileNetV2 (random parameters) on four images, which is mostly depthwise convolutions."""
    from transformers import MobileNetV2Config, MobileNetV2Model

    model = MobileNetV2Model(MobileNetV2Config(initializer_range=0.15)).eval().to(device)
    return torch.no_grad()(lambda i: host(model(noise(i, 4, 3, 224, 224).to(device)).pooler_output))


def convnext(device: str) -> Step:
    """ConvNeXt-tiny (random parameters) on two images."""
    from transformers import ConvNextConfig, ConvNextModel

    model = ConvNextModel(ConvNextConfig(layer_scale_init_value=0.5)).eval().to(device)
    return torch.no_grad()(lambda i: host(model(noise(i, 2, 3, 224, 224).to(device)).pooler_output))


def t5(device: str) -> Step:
    """Translation by T5-small with four beams."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(device)

    def step(i: int) -> np.ndarray:
        text = f"translate English to German: The {i + 2} old houses on the hill have been empty for a long time."
        inputs = tokenizer(text, return_tensors="pt").to(device)
        return host(model.generate(**inputs, num_beams=4, min_length=24, max_length=24))

    return step


def whisper(device: str) -> Step:
    """Whisper-tiny's encoder on 30 seconds of sound."""
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.to(device)
    return torch.no_grad()(lambda i: host(encoder(noise(i, 1, 80, 3000).to(device)).last_hidden_state))


def odd_sizes(device: str) -> Step:
    """The VAE decoder at a new odd size on every call."""
    vae = sd15_autoencoder(device)
    return torch.no_grad()(lambda i: host(vae.decode(noise(i, 1, 4, 13 + i % 3 * 2, 23 - i).to(device)).sample))


def train_gpt2(device: str) -> Step:
    """Forward, backward and AdamW on DistilGPT2, four rows of 96 tokens."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(i: int) -> np.ndarray:
        ids = torch.from_numpy(np.random.RandomState(i).randint(0, 20000, (4, 96))).to(device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return host(loss)

    return step


def gpt2(device: str) -> Step:
    """Sampling 40 tokens from GPT-2."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(device)

    def step(i: int) -> np.ndarray:
        torch.manual_seed(i)
        prompt = torch.tensor([[464, 1621, 286, 262, 1000 + i]], device=device)
        return host(model.generate(prompt, do_sample=True, min_length=45, max_length=45, pad_token_id=50256))

    return step


def host_decode(device: str) -> Step:
    """48 tokens from a compiled Llama of 32 very narrow layers. The time is the host's, as it is on a fast GPU."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(num_hidden_layers=32, vocab_size=256, initializer_range=0.2, eos_token_id=None, **sizes)
    model = LlamaForCausalLM(config).eval().to(device)
    model.generation_config.cache_implementation = "static"
    model.forward = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)
    options = {"do_sample": False, "max_new_tokens": 48, "output_logits": True, "return_dict_in_generate": True}
    return lambda i: host(model.generate(torch.arange(i, i + 8, device=device)[None], **options).logits[1])


def host_denoise(device: str) -> Step:
    """Twenty calls of a compiled UNet with Stable Diffusion 1.5's layers at 8 channels. The time is the host's."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=(8,) * 4, norm_num_groups=2, attention_head_dim=2, cross_attention_dim=8
    )
    unet, text = torch.compile(unet.eval().to(device), mode="reduce-overhead"), noise(0, 2, 7, 8).to(device)

    def step(i: int) -> np.ndarray:
        x = noise(i, 2, 4, 16, 16).to(device)
        for t in torch.arange(950, 0, -48, device=device):
            x = x - 0.02 * unet(x, t, text).sample
        return host(x)

    return torch.no_grad()(step)


def _mlp_train(device: str, wrap: Callable[[Step], Step]) -> Step:
    nn = torch.nn
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    model, x, y = nn.Sequential(*layers).to(device), noise(0, 32, 64).to(device), torch.arange(32, device=device) % 10
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    @wrap
    def step(i: int) -> np.ndarray:
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return host(loss[None])

    return lambda i: [step(i) for _ in range(200)][-1]


def mlp_train(device: str) -> Step:
    """200 steps of a small classifier with dropout, clipping and AdamW, whose time is the host's."""
    return _mlp_train(device, lambda step: step)


def mlp_train_compiled(device: str) -> Step:
    """The same with the whole step under torch.compile."""
    return _mlp_train(device, torch.compile)


def lstm(device: str) -> Step:
    """Two bidirectional layers of 512 units, over four sequences of 150 steps."""
    model = torch.nn.LSTM(320, 512, 2, batch_first=True, bidirectional=True).to(device)
    return torch.no_grad()(lambda i: host(model(noise(i, 4, 150, 320).to(device))[0]))


def ctc(device: str) -> Step:
    """CTC's loss and gradient for eight sequences of up to 300 frames and 60 labels."""
    labels = torch.arange(480, device=device).view(8, 60) % 31 + 1

    def step(i: int) -> np.ndarray:
        scores = noise(i, 300, 8, 32).to(device).requires_grad_()
        torch.nn.functional.ctc_loss(scores.log_softmax(2), labels, [300, 250] * 4, [60, 41] * 4).backward()
        return host(scores.grad)

    return step


def moe_decode(device: str) -> Step:
    """24 tokens from a small Qwen3 mixture of experts with random weights, which picks four of 32."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    config = Qwen3MoeConfig(
        num_hidden_layers=6, hidden_size=512, vocab_size=4000, eos_token_id=None, **heads, **experts
    )
    model = Qwen3MoeForCausalLM(config).eval().to(device)
    options = {"do_sample": False, "max_new_tokens": 24, "output_logits": True, "return_dict_in_generate": True}
    return lambda i: host(model.generate(torch.arange(i, i + 32, device=device)[None], **options).logits[0])


def augment(device: str) -> Step:
    """32 random crops, flips and colour changes of a uint8 image, as a data loader makes them. Needs torchvision."""
    from torchvision.transforms import v2

    changes = v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3, 0.3)
    transform = v2.Compose([*changes, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3)])
    image = (noise(0, 3, 480, 640).sigmoid() * 255).to(device, torch.uint8)
    return lambda i: host(torch.stack([transform(image) for _ in range(32)]).abs().mean((1, 2, 3)))
