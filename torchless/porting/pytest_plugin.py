"""`pytest --torchless`: run an existing suite on the facade."""

import pytest

from torchless import hook


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torchless").addoption("--torchless", action="store_true", help="serve torch from torchless")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.torchless:
        hook.activate()
