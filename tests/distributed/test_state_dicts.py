"""State dicts and checkpoints in one process."""

import multiprocessing
import os
import pickle

import pytest

import torch


def test_set_model_state_dict_fills_a_meta_model(expect):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    source, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta")
    model.bias = torch.nn.Parameter(torch.zeros(2))
    partial = {"weight": source.weight.detach(), "extra": torch.ones(1)}
    report = set_model_state_dict(model, partial, options=StateDictOptions(full_state_dict=True, strict=False))
    expect([model.weight, model.bias, report.missing_keys])
    expect.raises(lambda: set_model_state_dict(model, partial))


def test_a_checkpoint_keeps_nesting_and_other_values(tmp_path, expect):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    state = {"a": {"view": torch.arange(6).view(2, 3)[:, 1:], 3: [torch.tensor(1.5), {"b": (1, 2)}]}, "rates": [0.1]}
    metadata = dcp.save(state | {"none": torch.empty(0, 2)}, checkpoint_id=tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "file")
    expect([sorted(metadata.state_dict_metadata), torch.load(tmp_path / "file")])


def test_a_load_that_does_not_fit_changes_nothing(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"a": torch.ones(2), "b": torch.ones(2)}, checkpoint_id=tmp_path)
    for wrong, message in (({"b": torch.zeros(3)}, "Size mismatch"), ({"c": 1}, "Missing key")):
        with pytest.raises(dcp.CheckpointException, match=message):
            dcp.load({"a": (kept := torch.zeros(2))} | wrong, checkpoint_id=tmp_path)
        assert not kept.any()
    next(tmp_path.glob("*.distcp")).write_bytes(b"")
    with pytest.raises(dcp.CheckpointException, match="cut short"):
        dcp.load({"a": kept}, checkpoint_id=tmp_path)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(dcp.CheckpointException, match=r"may not name builtins\.print"):
        dcp.load({"a": kept}, checkpoint_id=tmp_path)


def test_a_save_that_is_killed_leaves_the_earlier_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp

    class Fatal:
        def __reduce__(self):
            os._exit(9)

    dcp.save({"a": torch.ones(2)}, checkpoint_id=tmp_path)
    saver = multiprocessing.get_context("fork").Process(
        target=lambda: dcp.save({"a": torch.full((2,), 2.0), "b": Fatal()}, checkpoint_id=tmp_path)
    )
    saver.start()
    saver.join()
    dcp.load(loaded := {"a": torch.zeros(2)}, checkpoint_id=tmp_path)
    assert (saver.exitcode, loaded["a"].tolist(), len(list(tmp_path.iterdir()))) == (9, [1, 1], 3)
    dcp.save(loaded, checkpoint_id=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
