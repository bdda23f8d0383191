import pytest
from hypothesis import HealthCheck, settings

from tests.support.browser import browser, page  # noqa: F401 - fixtures

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}
