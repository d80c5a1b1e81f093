"""Random training loops. Each keeps its state from step to step, and `compiled` wraps the model or the whole step."""

import random

STEPS, FIRST_REPLAY = 10, 4

_LAYERS = (
    "torch.tanh({})",
    "F.gelu({})",
    "F.layer_norm({}, (WIDTH,))",
    "F.dropout({}, 0.2 if DEVICE == 'cpu' else 0.0)",
    "({0}.softmax(-1) + {0})",
    "{}.sort(-1).values",
)
_LOSSES = (
    "F.cross_entropy(out, y)",
    "F.cross_entropy(out, y, ignore_index=1, label_smoothing=0.1, reduction='sum') / len(y)",
    "F.nll_loss(out.log_softmax(1), y)",
    "F.binary_cross_entropy(out[:, 0].sigmoid(), (y > 0).to(out.dtype))",
    "F.gaussian_nll_loss(out, x, x.square() + 1)",
    "F.mse_loss(out, x)",
)
# A large `eps` keeps the adaptive rules from magnifying rounding errors in small gradients.
_OPTIMIZERS = (
    "SGD({}, 0.05)",
    "SGD({}, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01)",
    "Adam({}, 0.01, eps=0.01, amsgrad=True)",
    "AdamW({}, 0.01, eps=0.01)",
    "NAdam({}, 0.01, eps=0.01)",
    "RAdam({}, 0.01, eps=0.01)",
    "RMSprop({}, 0.005, eps=0.01)",
    "Adagrad({}, 0.02, lr_decay=0.1, eps=0.01)",
)
_SCHEDULES = (
    "StepLR(optimizer, 6)",
    "CosineAnnealingLR(optimizer, 9)",
    "CosineAnnealingWarmRestarts(optimizer, 3, 2)",
    "LambdaLR(optimizer, lambda at: min(1.0, (at + 1) / 7))",
)
_TIMED = ("h", "h", "h * (1 + t / 20)", "h + torch.tensor([t], device=h.device).sin()", "h - h.new_full((), t) / 10")
_RETURNED = ("loss", "loss.detach()", "loss.item()", "loss.detach().cpu().numpy()")
_CLIPS = ("torch.nn.utils.clip_grad_norm_(params, 0.5)", "torch.nn.utils.clip_grad_value_(params, 0.1)")
_ZEROINGS = ("optimizer.zero_grad()", "optimizer.zero_grad(set_to_none=False)")
_INTERRUPTIONS = (
    "optimizer.param_groups[0]['lr'] *= 0.5",
    "params[0].data = params[0].data * 0.9",
    "params[-1].requires_grad_(False).grad = None",
    "params[0].grad = torch.ones_like(params[0])",
    "optimizer.state.pop(params[0], None) if type(optimizer).__name__ != 'Adagrad' else None",
)


def _model(rng: random.Random, depth: int) -> str:
    lines = ["def model(h, t):", f"h = {rng.choice(_TIMED)}"]
    for at in range(depth):
        layer = rng.choice(_LAYERS).format(f"F.linear(h, params[{2 * at}], params[{2 * at + 1}])")
        if rng.random() < 0.3:
            layer = f"torch.utils.checkpoint.checkpoint(lambda h: {layer}, h, use_reentrant=False)"
        lines.append(f"h = {layer}" + rng.choice(("", " + h")))
    return "\n    ".join([*lines, "return h"])


def _step(rng: random.Random, has_schedule: bool) -> str:
    one_pass = ["out = model(x, t)", f"loss = {rng.choice(_LOSSES)}", "loss.backward()"]
    body = [*one_pass, *["x = x.flip(0)", *one_pass] * (rng.random() < 0.2)]
    body += [rng.choice(_CLIPS)] * (rng.random() < 0.5) + ["optimizer.step()"] + ["schedule.step()"] * has_schedule
    if rng.random() < 0.9:
        body.insert(rng.choice((0, 2, len(body))), rng.choice(_ZEROINGS))
    body += ["average.lerp_(params[0].detach(), 0.3)"] * (rng.random() < 0.3)
    return "\n    ".join(["def step(x, y, t):", *body, "return " + rng.choice(_RETURNED)])


def training(rng: random.Random) -> list[str]:
    width, batch, depth = rng.choice((3, 8, 33, 96)), rng.choice((2, 5, 100)), rng.randint(1, 3)

    def normal(*shape: int, scale: float = 1.0) -> str:
        return f"normal({shape}, float32, {rng.randrange(1 << 30)}, {scale:.3})"

    params = ", ".join(f"{normal(width, width, scale=width**-0.5)}, {normal(width, scale=0.1)}" for _ in range(depth))
    groups = rng.choice(("params", "[{'params': params[:1], 'lr': 0.003}, {'params': params[1:]}]"))
    schedule, wrapped = rng.choice((None, None, *_SCHEDULES)), rng.choice(("step", "step", "step", "model"))
    interruption = rng.choice(_INTERRUPTIONS) if rng.random() < 0.3 else "pass"
    return [
        "import torch.utils.checkpoint",
        f"torch.manual_seed(0); WIDTH, params = {width}, [each.requires_grad_() for each in ({params})]",
        f"data, labels = {normal(STEPS, batch, width)}, whole({STEPS, batch}, int64, {rng.randrange(1 << 30)}, 0, 3)",
        f"optimizer, average = torch.optim.{rng.choice(_OPTIMIZERS).format(groups)}, params[0].detach().clone()",
        *([f"schedule = torch.optim.lr_scheduler.{schedule}"] if schedule else []),
        _model(rng, depth),
        _step(rng, schedule is not None),
        f"{wrapped}, losses = compiled({wrapped}), []",
        f"for at in range({STEPS}):\n    if at == 7: {interruption}\n    losses.append(step(data[at], labels[at], at))",
        "s0, s1 = torch.stack([torch.as_tensor(each, dtype=data.dtype).cpu() for each in losses]).detach(), average",
        *(f"s{at + 2}, g{at} = params[{at}].detach(), params[{at}].grad" for at in range(2 * depth)),
    ]
