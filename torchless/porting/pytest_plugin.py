"""`pytest --torchless`: run an existing suite on the facade, and sum up its failures by what torchless lacks."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from torchless import hook

# Failures are read as text, since that is what xdist workers, collection errors and child processes have in common.
_MISSING = [
    (re.compile(pattern), template)
    for pattern, template in (
        (r"AttributeError: module '(torch(?:\.[\w.]+)?)' has no attribute '(\w+)'", r"\1.\2"),
        (r"AttributeError: (?:type object )?'(?:Tensor|Parameter)' (?:object )?has no attribute '(\w+)'", r"Tensor.\1"),
        (r"ModuleNotFoundError: No module named '(torch\.[\w.]+)'", r"\1"),
        (r"ImportError: cannot import name '(\w+)' from '(torch(?:\.[\w.]+)?)'", r"\2.\1"),
        (r"UnsupportedError: (.+?)(?:[.:;,] | is not supported|\.?\n|\.?$)", r"\1"),
    )
]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchless")
    group.addoption("--torchless", action="store_true", help="serve torch from torchless")
    group.addoption(
        "--torchless-known-failures",
        metavar="FILE",
        help="with --torchless: the tests that must fail, one `NODE_ID # reason` a line",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.torchless:
        try:
            hook.activate()
        except RuntimeError as error:  # another plugin imported PyTorch
            raise pytest.UsageError(str(error)) from error


def pytest_configure(config: pytest.Config) -> None:
    if config.option.torchless:
        path = config.option.torchless_known_failures
        known = read_known_failures(config.invocation_params.dir / path) if path else {}
        config.pluginmanager.register(PortingRun(known))


def read_known_failures(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise pytest.UsageError(f"cannot read the known failures in {path}: {error}") from error
    entries = (re.split(r"(?:^|\s)#", line, maxsplit=1) for line in lines)
    return {test.strip(): "".join(reason).strip() for test, *reason in entries if test.strip()}


def missing_name(failure: str) -> str | None:
    """What the text of a failure says that torchless lacks. Of chained errors, the last one counts."""
    found = [(match.start(), match.expand(name)) for pattern, name in _MISSING for match in pattern.finditer(failure)]
    return max(found)[1] if found else None


class PortingRun:
    """The hooks that are registered only under `--torchless`."""

    def __init__(self, known_failures: dict[str, str]) -> None:
        self.known_failures = known_failures

    def pytest_report_header(self) -> str:
        return "torch: served by torchless"

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        names = [item.nodeid, item.nodeid.partition("[")[0], *(parent.nodeid for parent in item.listchain()[::-1])]
        if name := next((name for name in names if name in self.known_failures), None):
            reason = self.known_failures[name] or "a known failure under torchless"
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        groups: dict[str | None, list[str]] = defaultdict(list)
        for report in terminalreporter.stats.get("failed", []) + terminalreporter.stats.get("error", []):
            groups[missing_name(report.longreprtext)].append(report.nodeid)
        others = groups.pop(None, [])
        if not groups:
            return
        terminalreporter.section("what torchless lacks")
        for name, tests in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
            terminalreporter.line(f"{len(tests):5}  {name}  (such as {min(tests)})")
        if others:
            terminalreporter.line(f"{len(others):5}  failed for other reasons")
