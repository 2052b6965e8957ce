"""Qualcomm's real exporter, installed from its lock, up to where it needs the network."""

import json
import subprocess
from pathlib import Path

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.config.hub_models import EXPORTER_QAIRT, hub_models
from npu_assets.fetch import environments
from npu_assets.flow.runner import call_step
from npu_assets.hub.request import Request

pytestmark = pytest.mark.opt_in("exporter")
PARSE = """
import importlib, json, sys
import aimet_onnx.quantsim
from qai_hub_models.cli import dispatch

found = {}
for model, *words in json.loads(sys.argv[1]):
    recipe = dispatch.resolve_recipe_dir(model)
    args = dispatch.build_export_parser_for(recipe).parse_args(words)
    module = importlib.import_module(f"qai_hub_models.models.{model}.model")
    found[model] = [
        dispatch._confirm_run_ok(recipe, args),
        str(args.precision),
        args.device.name,
        args.context_lengths,
        args.sequence_lengths,
        args.link_options,
        args.target_runtime.default_qairt_version.api_version,
        module.HF_REPO_NAME,
        module.MIN_MEMORY_RECOMMENDED,
    ]
print(json.dumps(found))
"""


@pytest.fixture(scope="session")
def environment(once):
    def make(folder):
        environments.create(lock=ROOT / "envs/export.txt", output=folder / "environment")

    return once("export", make) / "environment"


@pytest.fixture(autouse=True)
def shut_in(environment, service, hugging_face, here, monkeypatch):
    """The loopback service is the proxy, and forwards nothing."""
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, service.url)
    for name in ("QAIHM_STORE_ROOT", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(here))


def request_for(model, qairt=None):
    return Request(
        hub_model=model,
        device="Snapdragon X Elite CRD",
        context_length=2048,
        prompt_window=64,
        qairt_version=qairt,
        exporter=("qai-hub-models",),
    )


def test_its_parser_takes_our_command_for_every_model(environment):
    models = {name: model for name, model in hub_models().items() if model.environment}
    commands = [request_for(name, "2.51").arguments(Path("out put")) for name in models]
    output = subprocess.check_output(
        [environments.python_of(environment), "-c", PARSE, json.dumps(commands)],
        env=environments.variables_for(environment),
        stdin=subprocess.DEVNULL,
    )
    asked = [True, "w4a16", "Snapdragon X Elite CRD", [2048], [64, 1], "--qairt_version=2.51"]
    assert json.loads(output.splitlines()[-1]) == {
        name: [*asked, EXPORTER_QAIRT, model.checkpoint, model.memory_gb]
        for name, model in models.items()
    }


def test_the_export_step_gets_it_as_far_as_its_first_download(environment, service):
    request = request_for("llama_v3_2_1b_instruct")
    arguments = {"request": request, "environment": environment, "waived": ["memory", "disk"]}
    with pytest.raises(BuildError, match=r"(?s)ProxyError.*/w4a16/model.encodings.*too little"):
        call_step("hub.export:export", arguments, Path("build/export/result"))
    assert "/api/v1/devices/" in [request.path for request in service.requests]
