"""The settings of a launch."""

import os
from dataclasses import dataclass, field
from typing import Any

from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs
from torchless.errors import UnsupportedError


@dataclass
class LaunchConfig:
    min_nodes: int
    max_nodes: int
    nproc_per_node: int
    logs_specs: DefaultLogsSpecs | None = None
    run_id: str = ""
    role: str = "default_role"
    rdzv_endpoint: str = ""
    rdzv_backend: str = "etcd"
    rdzv_configs: dict[str, Any] = field(default_factory=dict)
    rdzv_timeout: int = -1
    max_restarts: int = 3
    monitor_interval: float = 0.1
    start_method: str = "spawn"
    log_line_prefix_template: str | None = None
    local_addr: str | None = None
    event_log_handler: str = "null"
    signals_to_handle: str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    duplicate_stdout_filters: list[str] | None = None
    duplicate_stderr_filters: list[str] | None = None
    virtual_local_rank: bool = False
    shutdown_timeout: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.min_nodes <= self.max_nodes or self.nproc_per_node < 1:
            raise ValueError(
                "A launch needs at least one machine and one rank on each, but got "
                f"{self.min_nodes} to {self.max_nodes} machines with {self.nproc_per_node} ranks"
            )
        if self.max_restarts < 0 or self.monitor_interval <= 0:
            raise ValueError("max_restarts must not be negative, and monitor_interval must be positive")
        if self.event_log_handler != "null":
            raise UnsupportedError("The launcher has no event log. Leave out event_log_handler")
        if self.rdzv_timeout != -1:
            self.rdzv_configs["timeout"] = self.rdzv_timeout
        if self.shutdown_timeout is None:
            self.shutdown_timeout = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
