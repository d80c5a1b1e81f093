"""Workloads for speed.py: short programs as the libraries' own guides write them.

They need accelerate, diffusers, einops, kornia, peft, timm, torchaudio, torchsde, torchvision and transformers.
"""

import io

import numpy as np
from everyday import Step, _adam, _classifier, _infer, _mlp, _train, host, integers, noise

import torch
import torch.nn.functional as F
from torch import nn


def _llama(device: str, width: int, layers: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=2000, num_attention_heads=4, eos_token_id=None, **sizes)).to(device)


def beam_search(device: str) -> Step:
    """Twenty tokens of a small T5 with four beams."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=2000, d_model=128, d_kv=32, d_ff=512, num_layers=2, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).eval().to(device)
    options = {"num_beams": 4, "min_new_tokens": 20, "max_new_tokens": 20, "return_dict_in_generate": True}
    return lambda i: host(model.generate(integers(i, 2000, 2, 24).to(device), output_logits=True, **options).logits[0])


def nucleus_sampling(device: str) -> Step:
    """Forty tokens of a small Llama, with a temperature, top-p and a repetition penalty."""
    model = _llama(device, 128, 4).eval()
    options = {"do_sample": True, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.2, "max_new_tokens": 40}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return lambda i: host(model.generate(integers(i, 2000, 1, 12).to(device), **options).logits[0])


def preference_tuning(device: str) -> Step:
    """Two steps of direct preference optimisation of a LoRA, against the model without it."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_llama(device, 256, 4), LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))

    def likelihoods(ids: torch.Tensor) -> torch.Tensor:
        return model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))

    def loss(i: int) -> torch.Tensor:
        ids = integers(i, 2000, 8, 48).to(device)
        with torch.no_grad(), model.disable_adapter():
            reference = likelihoods(ids)
        chosen, rejected = (likelihoods(ids) - reference).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    return _train(_adam(each for each in model.parameters() if each.requires_grad), loss, 2)


def sentence_search(device: str) -> Step:
    """Embeds twenty queries one at a time with a small BERT, and finds the nearest of 5,000 sentences."""
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=192, num_hidden_layers=3, num_attention_heads=6, intermediate_size=768)
    model, corpus = BertModel(config).eval().to(device), F.normalize(noise(0, 5000, 192)).to(device)

    @torch.inference_mode()
    def nearest(ids: torch.Tensor) -> np.ndarray:
        query = F.normalize(model(ids.to(device)).last_hidden_state.mean(1))
        return host((query @ corpus.T).topk(5).values)

    return lambda i: np.stack([nearest(integers(i + j, 30000, 1, 6 + j)) for j in range(20)])


def accelerated_epoch(device: str) -> Step:
    """An epoch of 32 batches under Accelerate, with accumulation, clipping and a schedule."""
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2), _mlp(50, 128, 128, 4)
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(noise(0, 1024, 50), integers(0, 4, 1024)), 32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    model, optimizer, data, schedule = accelerator.prepare(model, optimizer, data, schedule)

    def step(i: int) -> np.ndarray:
        for x, y in data:
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        return host(loss[None])

    return step


def ddpm_train(device: str) -> Step:
    """A step of a small unconditional UNet on eight images of 32 px, with a moving average of its weights."""
    from diffusers import DDPMScheduler, UNet2DModel
    from diffusers.training_utils import EMAModel

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    model = UNet2DModel(32, block_out_channels=(32, 64), layers_per_block=1, **blocks).to(device)
    average, scheduler = EMAModel(model.parameters()), DDPMScheduler()

    def loss(i: int) -> torch.Tensor:
        average.step(model.parameters())
        (clean, added), times = noise(i, 2, 8, 3, 32, 32).to(device), integers(i, 1000, 8).to(device)
        return F.mse_loss(model(scheduler.add_noise(clean, added, times), times).sample, added)

    return _train(_adam(model.parameters()), loss)


def latent_preview(device: str) -> Step:
    """Decodes a latent to 256 px with the tiny autoencoder, and makes a picture of it."""
    from diffusers import AutoencoderTiny
    from diffusers.image_processor import VaeImageProcessor

    model, processor = AutoencoderTiny().eval().to(device), VaeImageProcessor()
    return torch.no_grad()(
        lambda i: processor.postprocess(model.decode(noise(i, 1, 4, 32, 32).to(device)).sample, "np")[0, ::8, ::8]
    )


def vit_train(device: str) -> Step:
    """A step of timm's smallest vision transformer on sixteen images of 64 px."""
    import timm

    return _classifier(timm.create_model("vit_tiny_patch16_224", img_size=64, num_classes=10), device, 16, 3, 64, 64)


def convnext_atto(device: str) -> Step:
    """timm's ConvNeXt Atto on one image."""
    import timm

    return _infer(timm.create_model("convnext_atto"), device, 1, 3, 224, 224)


def grad_cam(device: str) -> Step:
    """A class activation map of ResNet-18, through a hook."""
    from torchvision.models import resnet18

    model, maps = resnet18().eval().to(device), []
    model.layer4.register_forward_hook(lambda module, inputs, output: maps.append(output))

    def step(i: int) -> np.ndarray:
        score = model(noise(i, 1, 3, 224, 224).to(device)).max()
        weights = torch.autograd.grad(score, found := maps.pop())[0].mean((2, 3), keepdim=True)
        return host(F.interpolate((weights * found).sum(1, keepdim=True), 224, mode="bilinear"))

    return step


def sample_grid(device: str) -> Step:
    """Saves 64 small images as one PNG, as a training script does."""
    from torchvision.utils import make_grid, save_image

    def step(i: int) -> np.ndarray:
        grid = make_grid(noise(i, 64, 3, 32, 32).to(device), normalize=True, scale_each=True)
        save_image(grid, io.BytesIO(), "png")
        return host(grid)

    return step


def cifar_loader(device: str) -> Step:
    """128 PIL images of 32 px through torchvision's classic transforms and a `DataLoader`."""
    from PIL import Image
    from torchvision import transforms as T

    steps = T.Compose([T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3)])
    images = [Image.fromarray(each) for each in integers(0, 256, 128, 32, 32, 3).byte().numpy()]
    loader = torch.utils.data.DataLoader(images, 32, collate_fn=lambda batch: torch.stack([*map(steps, batch)]))
    return lambda i: np.stack([host(batch.to(device).mean((2, 3))) for batch in loader])


def registration(device: str) -> Step:
    """Five steps of aligning two images of 128 px by a homography, with kornia's warp and SSIM."""
    import kornia

    moving, fixed = F.avg_pool2d(noise(0, 2, 1, 136, 136), 9, 1).to(device).split(1)
    homography = (torch.eye(3) + noise(1, 3, 3) * 1e-4)[None].to(device).requires_grad_()

    def loss(i: int) -> torch.Tensor:
        return kornia.losses.ssim_loss(kornia.geometry.warp_perspective(moving, homography, (128, 128)), fixed, 7)

    return _train(torch.optim.SGD([homography], 1e-12), loss, 5)


def camera_poses(device: str) -> Step:
    """Converts and composes 50 batches of rotations with kornia, and projects points through them."""
    from kornia import geometry

    points = noise(0, 16, 100, 3).to(device)

    def projected(angles: torch.Tensor) -> torch.Tensor:
        turns = geometry.quaternion_to_rotation_matrix(geometry.axis_angle_to_quaternion(angles))
        moved = points @ (turns @ geometry.axis_angle_to_rotation_matrix(angles / 2)).mT + 20
        return geometry.convert_points_from_homogeneous(moved)

    return lambda i: host(sum(map(projected, noise(i, 50, 16, 3).to(device))))


def mixer_train(device: str) -> Step:
    """Four steps of a small MLP-Mixer that is written with einops."""
    from einops.layers.torch import Rearrange, Reduce

    layers = [Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4), nn.Linear(48, 64)]
    for _ in range(2):
        layers += nn.LayerNorm(64), Rearrange("b n c -> b c n"), _mlp(64, 128, 64, activation=nn.GELU)
        layers += Rearrange("b c n -> b n c"), nn.LayerNorm(64), _mlp(64, 128, 64, activation=nn.GELU)
    model = nn.Sequential(*layers, Reduce("b n c -> b c", "mean"), nn.Linear(64, 10))
    return _classifier(model, device, 16, 3, 32, 32, batches=4)


def keyword_spotting(device: str) -> Step:
    """A step of a convolutional keyword spotter on sixteen seconds of sound, with SpecAugment."""
    from torchaudio import transforms as T

    features = T.MelSpectrogram(n_mels=40), T.AmplitudeToDB(), T.FrequencyMasking(8), T.TimeMasking(10)
    layers = nn.Conv1d(40, 64, 5), nn.BatchNorm1d(64), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(64, 10, 3)
    return _classifier(nn.Sequential(*features, *layers, nn.AdaptiveAvgPool1d(1), nn.Flatten()), device, 16, 16000)


def sde_paths(device: str) -> Step:
    """100 Euler steps of 64 paths of a neural SDE, with torchsde."""
    import torchsde

    class Sde(nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def __init__(self) -> None:
            super().__init__()
            self.drift = _mlp(4, 32, 4, activation=nn.Tanh)

        def f(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return self.drift(y)

        def g(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return 0.3 * y.sigmoid()

    sde, times = Sde().to(device), torch.linspace(0, 1, 5, device=device)

    @torch.no_grad()
    def step(i: int) -> np.ndarray:
        motion = torchsde.BrownianInterval(0, 1, (64, 4), device=device, entropy=i)
        return host(torchsde.sdeint(sde, noise(i, 64, 4).to(device), times, motion, "euler", 0.01))

    return step


def reinforce(device: str) -> Step:
    """An episode of 100 sampled actions, and its policy gradient."""
    policy = _mlp(4, 64, 2).to(device)

    def loss(i: int) -> torch.Tensor:
        terms = []
        for state in noise(i, 100, 4).numpy():
            choice = torch.distributions.Categorical(logits=policy(torch.from_numpy(state).to(device)))
            terms.append(choice.log_prob(action := choice.sample()) * (1 + action.item()))
        return -torch.stack(terms).sum()

    return _train(_adam(policy.parameters()), loss)


def bayesian_regression(device: str) -> Step:
    """Forty steps of variational inference for twenty weights."""
    x, y = noise(0, 200, 20).to(device), noise(1, 200).to(device)
    mean, spread = (torch.zeros(20, device=device, requires_grad=True) for _ in range(2))
    prior = torch.distributions.Normal(torch.zeros(20, device=device), 1.0)

    def loss(i: int) -> torch.Tensor:
        posterior = torch.distributions.Normal(mean, F.softplus(spread))
        fit = torch.distributions.Normal(x @ posterior.rsample(), 0.5).log_prob(y).sum()
        return torch.distributions.kl_divergence(posterior, prior).sum() - fit

    return _train(_adam([mean, spread]), loss, 40)


def federated_round(device: str) -> Step:
    """Five clients each load the weights and take four steps, and then their weights are averaged."""
    server, client = (_mlp(100, 200, 200, 10).to(device) for _ in range(2))
    train = _classifier(client, device, 32, 100, batches=4)

    def step(i: int) -> np.ndarray:
        states = []
        for member in range(5):
            client.load_state_dict(server.state_dict())
            losses = train(5 * i + member)
            states.append({name: value.clone() for name, value in client.state_dict().items()})
        server.load_state_dict({name: torch.stack([each[name] for each in states]).mean(0) for name in states[0]})
        return losses

    return step
