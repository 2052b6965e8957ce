import random

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.fetch import transfer
from support.hub_service import Fault, LoopbackServer

CONTENT = random.Random(0).randbytes(100_000)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(transfer, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with LoopbackServer() as server:
        server.files["a.zip"] = CONTENT
        yield server


@pytest.fixture
def download(server, tmp_path):
    return lambda: transfer.download(f"{server.url}/files/a.zip", tmp_path).read_bytes()


def ranges(server):
    return [request.headers.get("Range") for request in server.requests]


def test_each_try_goes_on_where_the_last_stopped(server, download):
    server.faults += [Fault("GET", "cut", 2), Fault("GET", 503), Fault("GET", 429)]
    assert download() == CONTENT
    assert ranges(server) == [None, "bytes=50000-", *3 * ["bytes=75000-"]]
    assert download() == CONTENT
    assert ranges(server)[-1] == "bytes=100000-"


@pytest.mark.parametrize("later", [CONTENT, CONTENT[::-1], b"short"], ids=["same", "new", "short"])
def test_a_later_run_resumes_unless_the_file_was_replaced(server, download, later):
    server.faults += [Fault("GET", "cut"), Fault("GET", 503, 6)]
    with pytest.raises(BuildError, match=r"HTTP 503.*50,000 bytes so far are kept"):
        download()
    server.files["a.zip"] = later
    assert download() == later
    assert ranges(server)[-1] == "bytes=50000-"


def test_a_refusal_is_not_retried(server, download):
    server.files.clear()
    with pytest.raises(BuildError, match=r"refuses a.zip with HTTP 404"):
        download()
    assert len(server.requests) == 1


def test_a_file_past_the_limit_is_refused_before_it_is_stored(download, monkeypatch, tmp_path):
    monkeypatch.setattr(transfer, "MAX_BYTES", 99_999)
    with pytest.raises(BuildError, match="over the limit"):
        download()
    assert not list(tmp_path.glob("*.part"))
