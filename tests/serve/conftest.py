import pytest

from support.served import serving


@pytest.fixture(scope="package")
def server(scripted):
    with serving(scripted / "twin") as started:
        yield started


@pytest.fixture
def client(server):
    with server.connect() as connected:
        yield connected
