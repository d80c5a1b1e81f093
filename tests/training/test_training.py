"""Training through accelerate, transformers' Trainer and diffusers' EMA follows PyTorch's loss curve."""

import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CURVE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its device and precision for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Run:
    def __init__(self, device, seed=0, dropout=0.0, **options):
        set_seed(0)
        loader = DataLoader(TensorDataset(torch.randn(16, 4), torch.randn(16, 2)), 4, shuffle=True)
        set_seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        self.accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2, **options)
        prepared = self.accelerator.prepare(model, optimizer, loader, schedule)
        self.model, self.optimizer, self.loader, self.schedule = prepared

    def epoch(self):
        losses = []
        for x, y in self.loader:
            with self.accelerator.accumulate(self.model):
                loss = nn.functional.mse_loss(self.model(x), y)
                self.accelerator.backward(loss)
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses


def test_accumulation_and_clipping(device, expect):
    run = Run(device)
    expect([run.epoch(), run.epoch()], **CURVE)


def test_a_resumed_run_equals_the_uninterrupted_one(device, tmp_path):
    run = Run(device, dropout=0.3)
    run.epoch()
    run.accelerator.save_state(tmp_path)
    losses = run.epoch()

    resumed = Run(device, seed=1, dropout=0.3)
    resumed.accelerator.load_state(tmp_path)

    assert resumed.epoch() == losses
    assert [p.tolist() for p in resumed.model.parameters()] == [p.tolist() for p in run.model.parameters()]


def test_mixed_precision(device, expect):
    """On a GPU float16 brings a GradScaler. PyTorch's CPU has only bfloat16 here, and is the reference for both."""
    run, computed_in = Run(device, mixed_precision="bf16" if device == "cpu" else "fp16"), set()
    run.model[0].register_forward_hook(lambda layer, inputs, output: computed_in.add(output.dtype))
    expect(run.epoch(), rtol=2e-2, atol=0)
    assert computed_in == {torch.bfloat16 if device == "cpu" else torch.float16}
    assert (run.accelerator.scaler is not None) == (device == "cuda")


def test_trainer_tunes_a_lora_and_resumes(tmp_path, expect):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    def train(checkpoint=None):
        set_seed(0)
        sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.5))
        model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 6))]
        steps = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 4}
        arguments = TrainingArguments(tmp_path, **steps, learning_rate=0.01, report_to=[], use_cpu=True)
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
        trainer.train(checkpoint)
        curve = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
        return [curve, trainer.evaluate()["eval_loss"]]

    expect([train(), train(str(tmp_path / "checkpoint-2"))], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("foreach", [False, True])
def test_ema(foreach, device, expect):
    from diffusers.training_utils import EMAModel

    layer = nn.Linear(4, 2).to(device)
    average = EMAModel(layer.parameters(), use_ema_warmup=True, foreach=foreach)
    for _ in range(4):
        layer.weight.data += 1
        average.step(layer.parameters())
    average.store(layer.parameters())
    average.copy_to(layer.parameters())
    expect(layer.weight)
    average.restore(layer.parameters())
    expect(layer.weight)
