"""One model over several ranks. `check_ranks.py` does more of this, on more ranks."""

from launching import gpus, passes_on


def test_dtensors():
    passes_on(2, "dtensors.py")


def test_sharded_models():
    passes_on(2, "sharded.py", **gpus(2))


def test_a_checkpoint_outlives_a_failed_save_and_loads_on_other_ranks(tmp_path):
    passes_on(2, "checkpoints.py", tmp_path, "saves", "fails_to_save_over")
    passes_on(1, "checkpoints.py", tmp_path, "loads")
