"""`torch.profiler` and `torchless profile`."""

import gzip
import json

import pytest
from environments import run_python

import torch
from torch import profiler


def test_ops_modules_and_ranges_are_counted():
    model, x = torch.nn.Sequential(torch.nn.Tanh()), torch.ones(2, 3)
    with profiler.profile(record_shapes=True, with_modules=True) as profile, profiler.record_function("mine"):
        model(x), model(x[0])
    model(x)

    averages = {average.key: average for average in profile.key_averages()}
    assert {key: average.count for key, average in averages.items()} == {
        "mine": 1,
        "Sequential": 2,
        "Sequential.0": 2,
        "torch.tanh": 2,
        "Tensor.__getitem__": 1,
    }
    assert averages["mine"].cpu_time_total == pytest.approx(profile.key_averages().self_cpu_time_total)
    by_shape = profile.key_averages(group_by_input_shape=True)
    assert [row.input_shapes for row in by_shape if row.key == "torch.tanh"] == [((2, 3),), ((3,),)]
    assert by_shape.table(sort_by="cpu_time_total", row_limit=1).splitlines()[2].split()[0] == "mine"


def test_a_module_that_raises_is_closed():
    with profiler.profile(with_modules=True) as profile:
        with pytest.raises(IndexError):
            torch.nn.Flatten(3)(torch.ones(1))
        torch.ones(1)
    failed, last = (next(e for e in reversed(profile.events()) if e.kind == kind) for kind in ("module", "op"))
    assert failed.start + failed.cpu_time_total <= last.start


@pytest.mark.parametrize("options", [{}, {"repeat": 2, "skip_first": 1}, {"skip_first": 3, "skip_first_wait": 1}])
def test_schedule(options, expect):
    action_at = profiler.schedule(wait=2, warmup=1, active=2, **options)
    expect([action_at(step).name for step in range(16)])


def test_a_schedule_writes_one_trace_for_each_cycle(tmp_path):
    handler = profiler.tensorboard_trace_handler(tmp_path, use_gzip=True)
    with profiler.profile(schedule=profiler.schedule(wait=1, warmup=0, active=2), on_trace_ready=handler) as profile:
        for step in range(6):
            with profiler.record_function(str(step)):
                pass
            profile.step()
    traces = (json.loads(gzip.decompress(path.read_bytes())) for path in sorted(tmp_path.iterdir()))
    assert [[event["name"] for event in trace["traceEvents"]] for trace in traces] == [["1", "2"], ["4", "5"]]


@pytest.mark.filterwarnings("ignore:torchless runs")
def test_read_backs_and_ops_that_left_the_gpu(device):
    x = torch.eye(2).to(device)
    with profiler.profile() as profile:
        torch.linalg.eigvalsh(x)
    (average,) = profile.key_averages()
    on_gpu = device == "cuda"
    assert (average.left_gpu, profile.engine_totals()["left_gpu"]) == (on_gpu, on_gpu)
    assert on_gpu or not average.read_backs


def test_the_command_reports_compilation_and_then_cache_hits(tmp_path):
    (tmp_path / "app.py").write_text("import sys, torch\nprint(torch.nn.Tanh()(torch.ones(2)).tolist(), sys.argv[1:])")

    def profile(*options):
        arguments = "-m", "torchless", "profile", *options, "app.py", "--top"
        return run_python(*arguments, cwd=tmp_path, TORCHLESS_CACHE=str(tmp_path / "cache"))

    first = profile("--json")
    report = json.loads(first.stdout)
    assert "['--top']" in first.stderr
    assert [(row["name"], row["calls"]) for row in report["modules"]] == [("Tanh", 1)]
    assert report["engine"]["compiled"] > 0 == report["engine"]["cache_hits"]
    assert "torch.tanh" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert f"0 compiled, {report['engine']['compiled']} from the cache" in profile().stdout
