"""`TORCH_LOGS` from inside a program."""

import logging
from typing import Any

from torchless.capture import reports


def set_logs(
    *, graph_breaks: bool = False, recompiles: bool = False, recompiles_verbose: bool = False, **others: Any
) -> None:
    """The other logs are about graphs and generated code, which do not exist, and so have no lines."""
    is_all = any(others.get(name) is not None and others[name] <= logging.DEBUG for name in ("dynamo", "all"))
    reports.set_log("graph_breaks", graph_breaks or is_all)
    reports.set_log("recompiles", recompiles or recompiles_verbose or is_all)


def getArtifactLogger(module_qname: str, artifact_name: str) -> logging.Logger:
    return logging.getLogger(f"{module_qname}.__{artifact_name}")
