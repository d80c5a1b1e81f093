"""The parallel modes of transformers and diffusers, over two GPUs. `argv[1]` is a folder that both ranks see."""

import copy
import sys
from pathlib import Path

import diffusers
import transformers
from cases import DEVICE, case, noise, run_cases

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

FOLDER = Path(sys.argv[1])
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def gradients(model):
    found = {name: param.grad for name, param in model.named_parameters() if param.grad is not None}
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in found.items()}


def check_language_model(kind, config, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "pad_token_id": 0}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    alone = transformers.AutoModelForCausalLM.from_config(kind(**sizes, **heads, **options)).to(DEVICE)
    alone.save_pretrained(folder := FOLDER / f"{kind.__name__}-{next(iter(config))}")
    dist.barrier()
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, (noise(2, 5) * 100).long() % 29 + 3
    model = load(folder, distributed_config=transformers.DistributedConfig(**config)).train()
    assert any(isinstance(param, DTensor) for param in model.parameters())
    for each in (alone, model):
        each(ids, labels=ids).loss.backward()
    assert_close(gradients(model), gradients(alone), **CLOSE)
    assert_close(model.eval().generate(ids, max_new_tokens=3), alone.eval().generate(ids, max_new_tokens=3))
    for shards in (False, True):
        model.save_pretrained(folder / f"saved-{shards}", distributed_checkpoint=shards)
        dist.barrier()
        assert_close(load(folder / f"saved-{shards}").to(DEVICE).state_dict(), alone.state_dict())


@case
def transformers_tensor_parallel():
    check_language_model(transformers.LlamaConfig, {"tp_size": 2})
    check_language_model(transformers.Qwen3Config, {"tp_size": 2}, tie_word_embeddings=True, head_dim=4)
    check_language_model(transformers.Phi3Config, {"tp_size": 2})


@case
def transformers_fully_sharded():
    check_language_model(transformers.LlamaConfig, {"fsdp_size": 2}, tie_word_embeddings=True)


def check_flux(config, backend="native"):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    alone = diffusers.FluxTransformer2DModel(
        1, 16, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes
    )
    shapes = {"hidden_states": (1, 16, 16), "encoder_hidden_states": (1, 8, 8), "pooled_projections": (1, 8)}
    shapes |= {"timestep": (1,), "img_ids": (16, 3), "txt_ids": (8, 3)}
    inputs = {name: noise(*shape) for name, shape in shapes.items()}
    (expected := alone.to(DEVICE)(**inputs, return_dict=False)[0]).square().sum().backward()
    (model := copy.deepcopy(alone)).zero_grad()
    model.set_attention_backend(backend)
    model.enable_parallelism(config=config)
    (result := model(**inputs, return_dict=False)[0]).square().sum().backward()
    assert_close(result, expected, **CLOSE)
    found = gradients(model)
    for name, grad in found.items():
        # A rank's gradient covers only its own tokens, or for a norm that all heads share, its own heads.
        if isinstance(config, diffusers.ContextParallelConfig) or (
            name.startswith("transformer") and ".attn.norm" in name
        ):
            dist.all_reduce(grad)
    wanted = gradients(alone)
    if isinstance(config, diffusers.TensorParallelConfig):  # diffusers reorders some weights of the single blocks
        found, wanted = ({name: each[name] for name in each if "single" not in name} for each in (found, wanted))
    assert_close(found, wanted, rtol=1e-3, atol=1e-3)


@case
def diffusers_ulysses():
    check_flux(diffusers.ContextParallelConfig(ulysses_degree=2))


@case
def diffusers_tensor_parallel():
    check_flux(diffusers.TensorParallelConfig(tp_degree=2))


@case
def diffusers_ring():
    check_flux(diffusers.ContextParallelConfig(ring_degree=2), "_native_flash")


run_cases()
