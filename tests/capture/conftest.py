import pytest

import torchless


@pytest.fixture(autouse=True)
def fresh_reports():
    if torchless.is_active():
        from torchless.capture import reports

        reports.declined.clear()
