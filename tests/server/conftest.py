import pytest
from servers import serving


@pytest.fixture(scope="session")
def server():
    with serving("-l", 100_000, "--max-queue", 40) as running:
        yield running
