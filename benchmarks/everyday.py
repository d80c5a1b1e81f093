"""Workloads for speed.py: programs that people write every day, small and large. Weights are random.

They need kornia, open_clip_torch, peft, spandrel, timm, torchaudio and torchvision on both sides.
"""

import io
import itertools
from collections.abc import Callable, Iterable

import numpy as np

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[int], np.ndarray]


def noise(seed: int, *shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype="float32"))


def integers(seed: int, high: int, *shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(seed).integers(high, size=shape))


def host(x: torch.Tensor) -> np.ndarray:
    return x.detach().float().cpu().numpy()


def _mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def _train(optimizer: torch.optim.Optimizer, loss: Callable[[int], torch.Tensor], batches: int = 1) -> Step:
    return lambda i: np.array([_descend(optimizer, loss(i * batches + j)) for j in range(batches)])


def _infer(model: nn.Module, device: str, *shape: int, read: Callable[..., torch.Tensor] = lambda out: out) -> Step:
    model = model.eval().to(device)
    return torch.no_grad()(lambda i: host(read(model(noise(i, *shape).to(device)))))


def _adam(parameters: Iterable[torch.Tensor]) -> torch.optim.Adam:
    """So slow a rate keeps rounding from sending the two sides apart."""
    return torch.optim.Adam(parameters, 1e-6)


def _classifier(model: nn.Module, device: str, *shape: int, batches: int = 1) -> Step:
    model, labels = model.to(device), integers(0, 10, shape[0]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, weight_decay=1e-4)
    return _train(optimizer, lambda i: F.cross_entropy(model(noise(i, *shape).to(device)), labels), batches)


def mnist_train(device: str) -> Step:
    """Four steps of a two-layer convolutional classifier, on 64 digits each."""
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)
    return _classifier(nn.Sequential(*features, nn.Flatten(), _mlp(9216, 128, 10)), device, 64, 1, 28, 28, batches=4)


def resnet_train(device: str) -> Step:
    """A step of timm's ResNet-18 on eight images of 128 px."""
    import timm

    return _classifier(timm.create_model("resnet18", num_classes=10), device, 8, 3, 128, 128)


def efficientnet_train(device: str) -> Step:
    """A step of EfficientNet-B0 on eight images of 128 px."""
    import timm

    return _classifier(timm.create_model("efficientnet_b0", num_classes=10), device, 8, 3, 128, 128)


def bert_train(device: str) -> Step:
    """A step of a four-layer BERT classifier, on 16 padded rows of 64 tokens."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)
    model = BertForSequenceClassification(config).to(device)
    mask, labels = (torch.arange(64) < integers(0, 40, 16, 1) + 24).long().to(device), integers(0, 2, 16).to(device)
    return _train(
        _adam(model.parameters()), lambda i: model(integers(i, 30000, 16, 64).to(device), mask, labels=labels).loss
    )


def seq2seq_train(device: str) -> Step:
    """Two steps of a small `nn.Transformer` with label smoothing."""
    embed, body = nn.Embedding(2000, 128), nn.Transformer(128, 4, 2, 2, 512, batch_first=True)
    model = nn.ModuleList([embed, body, head := nn.Linear(128, 2000)]).to(device)
    causal = body.generate_square_subsequent_mask(31, device=device)

    def loss(i: int) -> torch.Tensor:
        source, target = integers(i, 2000, 2, 16, 32).to(device)
        states = body(embed(source), embed(target[:, :-1]), tgt_mask=causal)
        return F.cross_entropy(head(states).transpose(1, 2), target[:, 1:], label_smoothing=0.1)

    return _train(_adam(model.parameters()), loss, 2)


def gan_train(device: str) -> Step:
    """A step of each side of a DCGAN, on 32 images of 32 px."""
    up = [nn.ConvTranspose2d(100, 256, 4), nn.BatchNorm2d(256), nn.ReLU(True)]
    down = [nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for wide, narrow in ((256, 128), (128, 64)):
        up += [nn.ConvTranspose2d(wide, narrow, 4, 2, 1), nn.BatchNorm2d(narrow), nn.ReLU(True)]
    for narrow, wide in ((64, 128), (128, 256)):
        down += [nn.Conv2d(narrow, wide, 4, 2, 1), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2, True)]
    generator = nn.Sequential(*up, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh()).to(device)
    critic = nn.Sequential(*down, nn.Conv2d(256, 1, 4), nn.Sigmoid(), nn.Flatten(0)).to(device)
    for_generator, for_critic, real = _adam(generator.parameters()), _adam(critic.parameters()), torch.ones(32)
    real, loss = real.to(device), F.binary_cross_entropy

    def step(i: int) -> np.ndarray:
        images, fakes = noise(i, 32, 3, 32, 32).to(device), generator(noise(i, 32, 100, 1, 1).to(device))
        first = _descend(for_critic, loss(critic(images), real) + loss(critic(fakes.detach()), 1 - real))
        return np.array([first, _descend(for_generator, loss(critic(fakes), real))])

    return step


def volume_train(device: str) -> Step:
    """A step of a small 3-D segmenter with instance norm and a Dice loss."""

    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.InstanceNorm3d(outputs), nn.PReLU())

    layers = block(1, 16), block(16, 32, 2), block(32, 32), nn.Upsample(scale_factor=2, mode="trilinear")
    model = nn.Sequential(*layers, block(32, 16), nn.Conv3d(16, 3, 1)).to(device)
    truth = F.one_hot(integers(0, 3, 2, 32, 32, 32)).movedim(-1, 1).float().to(device)

    def loss(i: int) -> torch.Tensor:
        chances = model(noise(i, 2, 1, 32, 32, 32).to(device)).softmax(1)
        return 1 - (2 * (chances * truth).sum((2, 3, 4)) / (chances + truth).sum((2, 3, 4))).mean()

    return _train(_adam(model.parameters()), loss)


def forecast_train(device: str) -> Step:
    """Four steps of a temporal convolutional network, with dilations and weight norm."""
    layers = [nn.Conv1d(8, 48, 1)]
    for dilation in (1, 2, 4, 8, 16):
        convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(48, 48, 3, dilation=dilation))
        layers += [nn.ConstantPad1d((2 * dilation, 0), 0), convolution, nn.GELU()]
    model = nn.Sequential(*layers, nn.Conv1d(48, 8, 1)).to(device)

    def loss(i: int) -> torch.Tensor:
        series = noise(i, 32, 8, 257).to(device)
        return F.smooth_l1_loss(model(series[..., :-1]), series[..., 1:])

    return _train(_adam(model.parameters()), loss, 4)


def tabular_epoch(device: str) -> Step:
    """An epoch over 4,096 rows, from a shuffling `DataLoader`, with batch norm and an accuracy."""
    rows = torch.utils.data.TensorDataset(noise(0, 4096, 30), integers(0, 2, 4096, 1).float())
    loader = torch.utils.data.DataLoader(rows, 64, shuffle=True)
    model = nn.Sequential(nn.Linear(30, 64), nn.BatchNorm1d(64), nn.ReLU(), _mlp(64, 32, 1)).to(device)
    optimizer = _adam(model.parameters())

    def batch(x: torch.Tensor, y: torch.Tensor) -> tuple[float, float]:
        logits = model(x)
        right = ((logits > 0) == y).float().mean().item()
        return 100 * _descend(optimizer, F.binary_cross_entropy_with_logits(logits, y)), right

    return lambda i: np.array([batch(x.to(device), y.to(device)) for x, y in loader])


def ppo(device: str) -> Step:
    """256 sampled actions, one at a time, and 16 clipped policy updates."""
    actor, critic = (_mlp(8, 64, 64, outputs, activation=nn.Tanh).to(device) for outputs in (4, 1))
    optimizer = _adam([*actor.parameters(), *critic.parameters()])

    def step(i: int) -> np.ndarray:
        states, returns = noise(i, 256, 8).to(device), noise(i, 256).to(device)
        actions, old = torch.zeros(256, dtype=torch.long, device=device), torch.zeros(256, device=device)
        with torch.no_grad():
            for t, state in enumerate(states):
                policy = torch.distributions.Categorical(logits=actor(state))
                actions[t] = action = policy.sample()
                old[t] = policy.log_prob(action)
        losses = []
        for rows in torch.randperm(256).to(device).repeat(4).split(64):
            policy, values = torch.distributions.Categorical(logits=actor(states[rows])), critic(states[rows])[:, 0]
            advantage = returns[rows] - values.detach()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (policy.log_prob(actions[rows]) - old[rows]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.01 * policy.entropy()
            losses.append(_descend(optimizer, F.mse_loss(values, returns[rows]) - gain.mean()))
        return np.array(losses)

    return step


def recommender_train(device: str) -> Step:
    """Eight steps of matrix factorisation, with bags of tags, on 2,048 pairs each."""
    users, items, tags = nn.Embedding(20000, 64), nn.Embedding(10000, 64), nn.EmbeddingBag(1000, 64)
    model, starts = nn.ModuleList([users, items, tags]).to(device), torch.arange(0, 8192, 4, device=device)

    def loss(i: int) -> torch.Tensor:
        user, liked, other = integers(i, 10000, 3, 2048).to(device)
        taste = users(user) + tags(integers(i, 1000, 8192).to(device), starts)
        return -F.logsigmoid((taste * (items(liked) - items(other))).sum(1)).mean()

    return _train(_adam(model.parameters()), loss, 8)


def graph_train(device: str) -> Step:
    """A step of two graph attention layers, over 20,000 nodes and 200,000 edges."""
    layers = nn.ModuleList([nn.Linear(64, 34), nn.Linear(32, 9)]).to(device)
    features, labels = noise(0, 20000, 64).to(device), integers(0, 7, 20000).to(device)

    def loss(i: int) -> torch.Tensor:
        x, (source, target) = features, integers(i, 20000, 2, 200000).to(device)
        for layer in layers:
            x = layer(x)
            scores, zeros = F.leaky_relu(x[source, 0] + x[target, 1], 0.2), x.new_zeros(20000)
            weights = (scores - zeros.scatter_reduce(0, target, scores.detach(), "amax")[target]).exp()
            weights = weights / zeros.scatter_add(0, target, weights)[target]
            x = F.elu(torch.zeros_like(x[:, 2:]).index_add_(0, target, weights[:, None] * x[source, 2:]))
        return F.cross_entropy(x, labels)

    return _train(_adam(layers.parameters()), loss)


def pinn_train(device: str) -> Step:
    """Ten steps of a physics-informed network on Burgers' equation, which takes second derivatives."""
    model = _mlp(2, 32, 32, 32, 1, activation=nn.Tanh).to(device)

    def loss(i: int) -> torch.Tensor:
        points = noise(i, 2000, 2).to(device).requires_grad_()
        u = model(points)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        return (u_t + u * u_x - 0.01 * u_xx).square().mean()

    return _train(_adam(model.parameters()), loss, 10)


def nerf_train(device: str) -> Step:
    """A step of a small radiance field: 512 rays of 64 sorted samples, encoded by sines."""
    model, octaves = _mlp(60, 64, 64, 4).to(device), 2.0 ** torch.arange(10, device=device)

    def loss(i: int) -> torch.Tensor:
        rays, depths = F.normalize(noise(i, 512, 1, 3).to(device), dim=-1), torch.rand(512, 64).to(device).sort()[0]
        angles = (rays * depths[..., None])[..., None] * octaves
        field = model(torch.cat([angles.sin(), angles.cos()], -1).flatten(2))
        opacity = 1 - (-F.softplus(field[..., 3]) * depths.diff(append=depths[:, -1:] + 1)).exp()
        light = F.pad(1 - opacity + 1e-10, (1, -1), value=1).cumprod(1)
        return F.mse_loss(((opacity * light)[..., None] * field[..., :3].sigmoid()).sum(1), rays[:, 0].abs())

    return _train(_adam(model.parameters()), loss, 4)


def gaussian_process(device: str) -> Step:
    """Three steps of fitting a Gaussian process to 800 points, through a Cholesky factor."""
    x, y = noise(0, 800, 5).to(device), noise(1, 800, 1).to(device)
    scales = torch.zeros(6, device=device, requires_grad=True)

    def loss(i: int) -> torch.Tensor:
        z = x * scales[:5].exp()
        covariance = (-(z[:, None] - z).square().sum(-1) / 2).exp() + scales[5].exp() * torch.eye(800, device=device)
        factor = torch.linalg.cholesky(covariance)
        return (y * torch.cholesky_solve(y, factor)).sum() / 2 + factor.diagonal().log().sum()

    return _train(_adam([scales]), loss, 3)


def kmeans(device: str) -> Step:
    """Five rounds of k-means on 30,000 vectors, and the ten nearest neighbours of 200 of them."""
    points = (noise(0, 30000, 64) + 4 * noise(1, 100, 64).repeat(300, 1)).to(device)

    def step(i: int) -> np.ndarray:
        centres = points[100 * i :][:100]
        for _ in range(5):
            nearest = torch.cdist(points, centres).argmin(1)
            centres = torch.zeros_like(centres).index_add_(0, nearest, points) / nearest.bincount()[:, None]
        unit = F.normalize(points)
        return host(torch.cat([centres.flatten(), (unit[:200] @ unit.T).topk(10).values.flatten()]))

    return step


def metrics(device: str) -> Step:
    """A confusion matrix, top-5 accuracy, a ROC curve, quantiles and calibration for 200,000 predictions."""
    logits, truth = noise(0, 200000, 20).to(device), integers(0, 20, 200000).to(device)

    def step(i: int) -> np.ndarray:
        chances = (logits * (1 + i / 10)).softmax(1)
        confidence, guess = chances.max(1)
        confusion = torch.bincount(truth * 20 + guess, minlength=400) / 500
        top = (chances.topk(5).indices == truth[:, None]).any(1).float().mean()
        hits = (truth == 0)[chances[:, 0].argsort(descending=True)]
        area = torch.trapezoid(hits.cumsum(0) / hits.sum(), (~hits).cumsum(0) / (~hits).sum())
        edges = torch.linspace(0, 1, 11, device=device)
        counts = torch.bucketize(confidence, edges).unique(return_counts=True)[1] / 200000
        return host(torch.cat([confusion, top[None], area[None], confidence.quantile(edges), counts]))

    return step


def sampling(device: str) -> Step:
    """Eight draws from 150,000 logits with a repetition penalty, a temperature and top-p."""
    import transformers

    penalty, warm = transformers.RepetitionPenaltyLogitsProcessor(1.1), transformers.TemperatureLogitsWarper(0.7)
    processors = transformers.LogitsProcessorList([penalty, warm, transformers.TopPLogitsWarper(0.9)])
    logits = 4 * noise(0, 8, 1, 150000).to(device)

    def step(i: int) -> np.ndarray:
        tokens = integers(i, 150000, 1, 200).to(device)
        for row in logits:
            tokens = torch.cat([tokens, processors(tokens, row).softmax(-1).multinomial(1)], 1)
        return host(tokens)

    return step


def merge_weights(device: str) -> Step:
    """Loads two half-precision checkpoints of 32 MiB, blends them, extracts a LoRA and saves the result."""
    files = io.BytesIO(), io.BytesIO()
    for seed, file in enumerate(files):
        torch.save({f"layer{i}": noise(seed + 2 * i, 1024, 1024).half() for i in range(16)}, file)

    def step(i: int) -> np.ndarray:
        first, second = (torch.load(io.BytesIO(file.getvalue()), device) for file in files)
        merged = {name: (0.7 * first[name].float() + 0.3 * second[name].float()).half() for name in first}
        torch.save(merged, io.BytesIO())
        return host(torch.svd_lowrank((merged["layer0"] - first["layer0"]).float(), 32)[1])

    return step


def audio_features(device: str) -> Step:
    """Resamples eight clips of five seconds, and takes their mel spectrograms, MFCCs and deltas."""
    from torchaudio import transforms

    resample, mfcc = transforms.Resample(44100, 16000), transforms.MFCC(melkwargs={"n_mels": 64})
    mel = nn.Sequential(transforms.MelSpectrogram(n_fft=1024, hop_length=256, n_mels=80), transforms.AmplitudeToDB())
    nn.ModuleList([resample, mfcc, mel]).to(device)
    clips, deltas = noise(0, 8, 220500).to(device), transforms.ComputeDeltas()

    def step(i: int) -> np.ndarray:
        sound = resample(clips * (1 + i))
        return host(torch.cat([mel(sound).flatten(), deltas(mfcc(sound)).flatten()]))

    return step


def wav2vec2(device: str) -> Step:
    """wav2vec 2.0's convolutions and four of its layers, on four seconds of sound."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    return _infer(Wav2Vec2ForCTC(Wav2Vec2Config(num_hidden_layers=4)), device, 1, 64000, read=lambda out: out.logits)


def vocoder(device: str) -> Step:
    """A narrow HiFi-GAN, from 100 frames to sound."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(upsample_initial_channel=256, initializer_range=0.05)
    return _infer(SpeechT5HifiGan(config), device, 100, 80)


def clip_search(device: str) -> Step:
    """open_clip's ViT-B/32 on two images and four captions."""
    import open_clip

    model, captions = open_clip.create_model("ViT-B-32").eval().to(device), integers(0, 49000, 4, 77).to(device)
    return torch.no_grad()(lambda i: host(torch.cat(model(noise(i, 2, 3, 224, 224).to(device), captions)[:2])))


def swin(device: str) -> Step:
    """torchvision's Swin-T on two images."""
    import torchvision

    return _infer(torchvision.models.swin_t(), device, 2, 3, 224, 224)


def segmenter(device: str) -> Step:
    """DeepLabV3 on MobileNetV3, to each pixel's confidence at 512 px."""
    from torchvision.models import segmentation

    model = segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
    model(noise(0, 2, 3, 64, 64))  # without statistics, the activations would vanish
    return _infer(model, device, 1, 3, 512, 512, read=lambda out: out["out"].softmax(1).max(1).values)


def upscaler(device: str) -> Step:
    """Three of ESRGAN's blocks from spandrel, from 64 px to 256."""
    from spandrel.architectures.ESRGAN import ESRGAN

    return _infer(ESRGAN(num_blocks=3), device, 1, 3, 64, 64)


def image_filters(device: str) -> Step:
    """kornia's blur, edges, dilation, colour conversion and SSIM on two images of 384 px."""
    import kornia

    def step(i: int) -> np.ndarray:
        images = noise(i, 2, 3, 384, 384).sigmoid().to(device)
        blurred = kornia.filters.gaussian_blur2d(images, (7, 7), (1.5, 1.5))
        edges = kornia.filters.sobel(kornia.color.rgb_to_grayscale(blurred))
        edges = kornia.morphology.dilation(edges, torch.ones(3, 3, device=device))
        return host(
            torch.cat([edges, kornia.color.rgb_to_lab(images) / 100, kornia.metrics.ssim(images, blurred, 5)], 1)
        )

    return step


def dqn(device: str) -> Step:
    """60 steps of deep Q-learning: a greedy action, a batch from the replay buffer, and a soft update."""
    online, target = (_mlp(4, 128, 128, 2).to(device) for _ in range(2))
    optimizer, buffer = _adam(online.parameters()), list(noise(0, 1000, 1, 4).to(device))

    def learn(i: int) -> float:
        with torch.no_grad():
            action = online(buffer[i % 1000]).max(1).indices.view(1, 1).item()
        states = torch.cat([buffer[at] for at in integers(i, 1000, 64).tolist()])
        with torch.no_grad():
            wanted = 1 + 0.99 * target(states + action).max(1).values
        values = online(states).gather(1, integers(i, 2, 64, 1).to(device))
        loss = _descend(optimizer, F.smooth_l1_loss(values, wanted.unsqueeze(1)))
        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data.copy_(0.005 * fast.data + 0.995 * slow.data)
        return loss

    return lambda i: np.array([learn(60 * i + j) for j in range(60)])


def crf_train(device: str) -> Step:
    """Four steps of a linear-chain CRF's likelihood, a position at a time, and a Viterbi decoding."""
    emit, moves = nn.Linear(32, 9).to(device), nn.Parameter(noise(0, 9, 9).to(device))
    rows, optimizer = torch.arange(16, device=device), _adam([moves, *emit.parameters()])
    mask = (torch.arange(40)[:, None] < integers(0, 20, 16) + 20).to(device)

    def loss(i: int) -> torch.Tensor:
        scores, tags = emit(noise(i, 40, 16, 32).to(device)), integers(i, 9, 40, 16).to(device)
        total, path = scores[0], scores[0, rows, tags[0]]
        for t in range(1, 40):
            path = path + (moves[tags[t - 1], tags[t]] + scores[t, rows, tags[t]]) * mask[t]
            following = (total.unsqueeze(2) + moves + scores[t].unsqueeze(1)).logsumexp(1)
            total = torch.where(mask[t].unsqueeze(1), following, total)
        return (total.logsumexp(1) - path).mean()

    return _train(optimizer, loss, 4)


def hmc(device: str) -> Step:
    """Twenty Hamiltonian Monte Carlo proposals of ten leapfrog steps, for a logistic regression."""
    x, y = noise(0, 100, 5).to(device), integers(0, 2, 100).float().to(device)
    prior = torch.distributions.Normal(torch.zeros(5, device=device), 1.0)

    def energy(position: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        position = position.detach().requires_grad_()
        value = F.binary_cross_entropy_with_logits(x @ position, y, reduction="sum") - prior.log_prob(position).sum()
        return value.detach(), torch.autograd.grad(value, position)[0]

    def step(i: int) -> np.ndarray:
        current = noise(i, 5).to(device) / 10
        for _ in range(20):
            position, momentum = current, torch.randn(5).to(device)
            value, slope = energy(position)
            before = value + momentum.dot(momentum) / 2
            for _ in range(10):
                momentum = momentum - 0.01 * slope
                position = position + 0.02 * momentum
                value, slope = energy(position)
                momentum = momentum - 0.01 * slope
            if torch.rand(()).log().item() < (before - value - momentum.dot(momentum) / 2).item():
                current = position
        return host(current)

    return step


def neural_ode(device: str) -> Step:
    """Two steps of fitting a vector field through 25 Runge-Kutta steps."""
    field = _mlp(2, 50, 2, activation=nn.Tanh).to(device)

    def loss(i: int) -> torch.Tensor:
        states, h = [noise(i, 20, 2).to(device)], 0.04
        for _ in range(25):
            k1 = field(y := states[-1])
            k2 = field(y + h / 2 * k1)
            k3 = field(y + h / 2 * k2)
            states.append(y + h / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + h * k3)))
        return torch.stack(states).abs().mean()

    return _train(_adam(field.parameters()), loss, 2)


def boxes(device: str) -> Step:
    """A detector's post-processing of 50 images: thresholds, box conversion, suppression and overlaps."""
    from torchvision import ops

    def kept(i: int) -> float:
        raw = noise(i, 500, 14).to(device).sigmoid()
        confidence, label = raw[:, 4:].max(1)
        is_likely = confidence > 0.85
        corners = ops.clip_boxes_to_image(ops.box_convert(raw[is_likely, :4] * 400, "cxcywh", "xyxy"), (400, 400))
        chosen = corners[ops.batched_nms(corners, confidence[is_likely], label[is_likely], 0.5)[:100]]
        return ops.box_iou(chosen, corners[:10]).max(0).values.mean().item()

    return lambda i: np.array([kept(50 * i + j) for j in range(50)])


def text_batches(device: str) -> Step:
    """Collating 40 batches of 32 token lists: padding, masks and masked-language-model corruption."""
    rows = [integers(row, 30000, 10 + row % 50).tolist() for row in range(1280)]

    def collate(batch: list[list[int]]) -> float:
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in batch], batch_first=True)
        labels, is_masked = ids.clone(), torch.bernoulli(torch.full(ids.shape, 0.15)).bool() & (ids != 0)
        labels[~is_masked] = -100
        ids[is_masked & (torch.rand(ids.shape) < 0.8)] = 103
        return (ids + labels).to(device).sum().item()

    return lambda i: np.array(list(torch.utils.data.DataLoader(rows, 32, shuffle=True, collate_fn=collate)), float)


def detector(device: str) -> Step:
    """torchvision's Faster R-CNN with MobileNetV3, on one image."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, box_score_thresh=0.0).eval().to(device)
    return torch.no_grad()(lambda i: host(model([noise(i, 3, 320, 400).to(device).sigmoid()])[0]["scores"][:10]))
