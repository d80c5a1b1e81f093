"""`torch.hub`'s downloads, from file URLs."""

import hashlib

import pytest

import torch
import torch.hub
from torch.utils import model_zoo


@pytest.fixture
def published(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    torch.save({"weight": torch.arange(3.0)}, path := tmp_path / "model.pth")
    return path


def test_a_checkpoint_is_downloaded_once(published, expect):
    expect(torch.hub.load_state_dict_from_url(published.as_uri(), progress=False))
    published.unlink()
    expect(model_zoo.load_url(published.as_uri()))
    expect([str(path.relative_to(published.parent)) for path in published.parent.rglob("*.pth")])


def test_a_wrong_hash_leaves_no_file(published, expect):
    right = hashlib.sha256(published.read_bytes()).hexdigest()[:8]
    wrong = published.rename(published.with_name("model-00000000.pth"))
    expect.raises(lambda: torch.hub.load_state_dict_from_url(wrong.as_uri(), check_hash=True))
    assert not list((published.parent / "home/hub/checkpoints").iterdir())
    named = wrong.rename(published.with_name(f"model-{right}.pth"))
    expect(torch.hub.load_state_dict_from_url(named.as_uri(), check_hash=True))
