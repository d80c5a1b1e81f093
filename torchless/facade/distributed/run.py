"""`torchrun`: its flags, and from them the settings of a launch. `accelerate launch` calls this too."""

import argparse
import os
import runpy
import sys
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed._errors import DistError
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException, Std
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torchless.errors import UnsupportedError


def _words(text: str) -> list[str]:
    """Separated by commas. Two in a row are a comma in a word."""
    return [word.replace("\0", ",") for word in text.replace(",,", "\0").split(",") if word]


def get_args_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Run a script on several ranks.", epilog="A flag's default may be set by a variable: PET_NNODES=2."
    )

    def flag(name: str, default: Any, help: str, *short: str, **options: Any) -> None:
        given = os.environ.get(f"PET_{name.upper().replace('-', '_')}")
        if default is False:
            default, given, options = given not in (None, "", "0"), None, {"action": "store_true"}
        spellings = dict.fromkeys([*short, f"--{name}", f"--{name.replace('-', '_')}"])
        parser.add_argument(*spellings, default=default if given is None else given, help=help, **options)

    flag("nnodes", "1:1", "number of machines, or MIN:MAX")
    flag("nproc-per-node", "1", "ranks on this machine: a number, gpu, cpu or auto")
    flag("standalone", False, "one machine, on a free port")
    flag("node-rank", 0, "this machine's number, for the static backend", type=int)
    flag("master-addr", "127.0.0.1", "address of machine 0, for the static backend")
    flag("master-port", None, "its port: by default a free one on one machine, and 29500 on several", type=int)
    flag("rdzv-backend", "static", "static, or c10d, which numbers the machines as they come")
    flag("rdzv-endpoint", "", "HOST:PORT where the machines meet")
    flag("rdzv-id", "none", "the job's name, the same on every machine")
    flag("rdzv-conf", "", "timeouts of the meeting, as in join_timeout=60,last_call_timeout=5")
    flag("local-addr", None, "this machine's name in messages")
    flag("max-restarts", 0, "how often all ranks are started again after a failure", type=int)
    flag("monitor-interval", 0.1, "seconds between two looks at the ranks", type=float)
    flag("shutdown-timeout", None, "seconds that ranks get to end before they are killed (30)", type=int)
    flag("signals-to-handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT", "signals that are passed on to the ranks")
    flag("virtual-local-rank", False, "show each rank only its own GPU, and set LOCAL_RANK to 0")
    flag("role", "default", "the ranks' ROLE_NAME")
    flag("module", False, "the script is a module, as in python -m", "-m")
    flag("no-python", False, "the script is a program")
    flag("run-path", False, "run the script by runpy, in processes of multiprocessing")
    flag("start-method", "spawn", "how --run-path starts them", choices=["spawn", "fork", "forkserver"])
    flag("log-dir", None, "folder for the ranks' logs")
    flag("redirects", "0", "streams that go to logs: 1 is out, 2 is err, 3 is both; 0:1,1:2 chooses by rank", "-r")
    flag("tee", "0", "streams that go to logs and to the console", "-t")
    flag("local-ranks-filter", "", "ranks that the console shows, as in 0,1")
    flag("duplicate-stdout-filters", [], "copy the teed lines that hold one of these words to one file", type=_words)
    flag("duplicate-stderr-filters", [], "the same for stderr", type=_words)
    for name in ("numa-binding", "logs-specs", "event-log-handler"):
        flag(name, "null" if name == "event-log-handler" else None, "not supported")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser


def parse_args(args: Sequence[str] | None) -> argparse.Namespace:
    return get_args_parser().parse_args(args)


def parse_min_max_nnodes(nnodes: str) -> tuple[int, int]:
    if len(bounds := str(nnodes).split(":")) > 2 or not all(bound.strip().isdecimal() for bound in bounds):
        raise ValueError(f"--nnodes must be a number or MIN:MAX, not {nnodes!r}")
    return int(bounds[0]), int(bounds[-1])


def determine_local_world_size(nproc_per_node: str) -> int:
    if (text := str(nproc_per_node).strip()).isdecimal():
        return int(text)
    if text not in ("auto", "cpu", "gpu"):
        raise ValueError(f"--nproc-per-node must be a number, gpu, cpu or auto, not {text!r}")
    gpus = 0 if text == "cpu" else torch.cuda.device_count()
    if text == "gpu" and not gpus:
        raise ValueError("--nproc-per-node is gpu, but there is none. `torchless doctor` says why")
    return gpus or os.cpu_count() or 1


def _rendezvous(args: argparse.Namespace, max_nodes: int) -> dict[str, Any]:
    pairs = [pair.partition("=") for pair in _words(args.rdzv_conf or "")]
    if not all(value.strip() for _, _, value in pairs):
        raise ValueError(f"--rdzv-conf must be KEY=VALUE,KEY=VALUE, not {args.rdzv_conf!r}")
    options: dict[str, Any] = {key.strip(): value.strip() for key, _, value in pairs}
    backend, endpoint, name = args.rdzv_backend, args.rdzv_endpoint, args.rdzv_id
    if args.standalone:
        backend, endpoint, name = "c10d", "localhost:0", str(uuid.uuid4())
    elif backend == "static":
        options["rank"] = args.node_rank
        port = (29500 if max_nodes > 1 else 0) if args.master_port is None else args.master_port
        host = args.master_addr.strip("[]")
        endpoint = endpoint or (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return {"rdzv_backend": backend, "rdzv_endpoint": endpoint, "run_id": name, "rdzv_configs": options}


def run_script_path(training_script: str, *training_script_args: str) -> None:
    sys.argv = [training_script, *training_script_args]
    runpy.run_path(training_script, run_name="__main__")


def _command(args: argparse.Namespace) -> list[Any]:
    if args.no_python and args.module:
        raise ValueError("--no-python and --module exclude each other")
    python = [os.environ.get("PYTHON_EXEC", sys.executable), "-u", *(["-m"] if args.module else [])]
    start = [run_script_path] if args.run_path else [] if args.no_python else python
    rank = [] if getattr(args, "use_env", True) else ["--local-rank=${local_rank}"]
    return [*start, args.training_script, *rank, *args.training_script_args]


def config_from_args(args: argparse.Namespace) -> tuple[LaunchConfig, Any, list[str]]:
    if args.numa_binding or args.logs_specs not in (None, "default"):
        raise UnsupportedError("--numa-binding and --logs-specs are not supported. Leave them out")
    min_nodes, max_nodes = parse_min_max_nnodes(args.nnodes)
    shown = {int(rank) for rank in _words(args.local_ranks_filter)}
    same_name = (
        "role max_restarts monitor_interval start_method local_addr event_log_handler signals_to_handle "
        "duplicate_stdout_filters duplicate_stderr_filters virtual_local_rank shutdown_timeout"
    )
    config = LaunchConfig(
        min_nodes,
        max_nodes,
        determine_local_world_size(args.nproc_per_node),
        DefaultLogsSpecs(args.log_dir, Std.from_str(args.redirects), Std.from_str(args.tee), shown),
        log_line_prefix_template=os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
        **_rendezvous(args, max_nodes),
        **{name: getattr(args, name) for name in same_name.split()},
    )
    entrypoint, *arguments = _command(args)
    return config, entrypoint, arguments


def run(args: argparse.Namespace) -> None:
    config, entrypoint, arguments = config_from_args(args)
    if config.nproc_per_node > 1 and "OMP_NUM_THREADS" not in os.environ:
        print("torchrun: each rank gets one CPU thread. Set OMP_NUM_THREADS for more.", file=sys.stderr)
        os.environ["OMP_NUM_THREADS"] = "1"
    elastic_launch(config, entrypoint)(*arguments)


def run_as_command(args: argparse.Namespace) -> None:
    """The launcher's own traceback would only hide the ranks'."""
    try:
        run(args)
    except (ChildFailedError, DistError, SignalException, UnsupportedError, ValueError, OSError) as error:
        if not isinstance(error, SignalException):
            sys.exit(f"torchrun: {type(error).__name__}: {error}")
        sys.exit(128 + error.sigval)


def main(args: Sequence[str] | None = None) -> None:
    run_as_command(parse_args(args))


if __name__ == "__main__":
    main()
