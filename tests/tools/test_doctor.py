"""`torchless doctor` and `torchless cache`."""

import importlib.metadata
import json

from environments import run_python

import torch
from torchless.cli import main


def test_a_healthy_environment():
    result = run_python("-m", "torchless", "doctor", "--json", TORCHLESS="1", TORCHLESS_DEVICE="CPU")
    report = json.loads(result.stdout)
    assert (result.returncode, report["problems"]) == (0, [])
    assert (report["hook"]["on"], report["hook"]["reason"]) == (True, "TORCHLESS=1")
    assert [(device["device"], device["self_test"]) for device in report["devices"]] == [
        ("cpu", "ok"),
        ("cuda:0", "ok"),
    ]
    assert "bfloat16" in report["devices"][0]["dtypes"]
    assert all(state["devices"] or state["needs"] for state in report["backends"].values())


def test_a_bad_device_is_a_problem_and_the_rest_is_still_reported():
    result = run_python("-m", "torchless", "doctor", TORCHLESS="0", TORCHLESS_DEVICE="abacus")
    assert result.returncode == 1
    for text in ("off TORCHLESS=0", "self-test ok", "Problem: TORCHLESS_DEVICE=abacus"):
        assert text in " ".join(result.stdout.split())


def test_the_module_and_its_metadata_have_one_version():
    assert torch.__version__ == importlib.metadata.version("torch") == "2.13.0+torchless"


def test_clearing_the_cache_deletes_only_kernels(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHLESS_CACHE", str(tmp_path))
    (tmp_path / "a.kernel").write_text("12345")
    (tmp_path / "notes.txt").touch()
    for action, contents in (("info", (1, 5)), ("clear", (0, 0))):
        assert main(["cache", action, "--json"]) == 0
        state = json.loads(capsys.readouterr().out)
        assert (state["entries"], state["bytes"]) == contents
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
