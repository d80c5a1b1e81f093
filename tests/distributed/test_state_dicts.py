"""State dicts and checkpoints in one process."""

import torch


def test_set_model_state_dict_fills_a_meta_model(expect):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    source, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta")
    model.bias = torch.nn.Parameter(torch.zeros(2))
    partial = {"weight": source.weight.detach(), "extra": torch.ones(1)}
    report = set_model_state_dict(model, partial, options=StateDictOptions(full_state_dict=True, strict=False))
    expect([model.weight, model.bias, report.missing_keys])
    expect.raises(lambda: set_model_state_dict(model, partial))
