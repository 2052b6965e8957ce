"""Fixtures for a loopback AI Hub and Hugging Face."""

import hashlib
import re
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from qai_hub.util import session

from support.hub_service import HubService, LoopbackServer, route


class LinkingService(HubService):
    """Answers the link job of part i with `binaries[i - 1]`."""

    def __init__(self):
        super().__init__()
        self.binaries = [b"first binary", b"second binary"]
        self.runners = {"compile": self._compile, "link": self._link}

    def _compile(self, job):
        self.finish(job, job.options.encode(), "QNN_DLC")

    def _link(self, job):
        graphs = b" ".join(self.files[model.model_id] for model in job.models.models)
        found = re.findall(rb"(prompt|token)_ar\d+_cl\d+_(\d+)_of", graphs)
        part, half = found[0][1], len(found) // 2
        assert found == [(b"prompt", part)] * half + [(b"token", part)] * half, "not one part's"
        self.finish(job, self.binaries[int(part) - 1], "QNN_CONTEXT_BINARY")

    @property
    def exporter(self):
        program = Path(__file__).with_name("hub_exporter.py")
        return [sys.executable, str(program), str(len(self.binaries))]

    @property
    def counts(self):
        return len(self.jobs_of("compile")), len(self.jobs_of("link"))


class HuggingFace(LoopbackServer):
    """Serves `content` as the files of owner/open. owner/gated needs access; no other exists."""

    commit = "c0" * 20

    def __init__(self):
        super().__init__()
        self.content = {"config.json": b"{}"}
        self.refusals = {"gated": (403, {"X-Error-Code": "GatedRepo"}, b""), "open": None}

    @route("GET", r"/owner/(\w+)/resolve/(\w+)/(.+)")
    def get(self, request, name, revision, file):
        if refusal := self.refusals.get(name, (401, {"X-Error-Code": "RepoNotFound"}, b"")):
            return refusal
        if revision not in ("main", self.commit):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if file not in self.content:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit}, b""
        tag = hashlib.sha256(self.content[file]).hexdigest()
        return 200, {"X-Repo-Commit": self.commit, "ETag": f'"{tag}"'}, self.content[file]

    @route("HEAD", r"/owner/(\w+)/resolve/(\w+)/(.+)")
    def head(self, request, *groups):
        return self.get(request, *groups)


@pytest.fixture
def service(tmp_path, monkeypatch):
    """The loopback AI Hub, which this process and its children are pointed at."""
    monkeypatch.setattr(session, "BACKOFF_FACTOR", 0.001)
    monkeypatch.setattr("backoff._sync._next_wait", lambda *arguments: 0.001)
    with LinkingService() as service:
        for name, value in service.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield service


@pytest.fixture
def hugging_face(tmp_path, monkeypatch):
    """The same for Hugging Face, with an empty cache and no token."""
    with HuggingFace() as server:
        settings = {"HF_HUB_CACHE": str(tmp_path / "hf"), "HF_TOKEN_PATH": str(tmp_path / "none")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "127.0.0.1")
        yield server


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"
