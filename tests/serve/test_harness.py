"""lm-evaluation-harness scores the real SmolLM2's twin through the server, as the guide shows."""

import json
import subprocess

import pytest
import yaml

from npu_assets.fetch import environments
from npu_assets.llm.divergence import negative_log_likelihood
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.text.tokenizer import Tokenizer
from support.projects import REPOSITORY
from support.served import serving

pytestmark = pytest.mark.opt_in("harness")
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo"}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": list(CAPITALS.values())},
    "write": {
        "output_type": "generate_until",
        "target_delimiter": "",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8},
        "filter_list": [
            {
                "name": "stripped",
                "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
            }
        ],
    },
}


def write_tasks(folder):
    rows = [{"country": country, "capital": capital} for country, capital in CAPITALS.items()]
    (folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, particular in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}},
            "test_split": "test",
            "doc_to_text": "The capital of Spain is Madrid. The capital of {{country}} is",
            "doc_to_target": "capital",
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | particular))


def test_the_harness_gets_the_twins_own_likelihoods_and_answers(smollm2, once, tmp_path):
    def install(folder):
        environments.create(
            lock=REPOSITORY / "tests/serve/harness.txt", output=folder / "environment"
        )

    environment, twin = once("harness", install) / "environment", smollm2 / "twins/smollm2_135m"
    write_tasks(tmp_path)
    offline = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    with serving(twin) as server:
        model = f"model=smollm2_135m,base_url={server.url}/completions,tokenizer={twin}"
        command = ["lm_eval", "--model", "local-completions", "--model_args", model]
        command += ["--tasks", ",".join(TASKS), "--include_path", tmp_path]
        command += ["--log_samples", "--output_path", tmp_path / "results"]
        subprocess.run(command, env=environments.variables_for(environment) | offline, check=True)

    [results] = tmp_path.glob("results/*/results_*.json")
    scores = json.loads(results.read_text())["results"]
    assert scores["choose"]["acc,none"] == scores["write"]["exact_match,stripped"] == 1

    [samples] = tmp_path.glob("results/*/samples_choose_*.jsonl")
    sample = json.loads(samples.read_text().splitlines()[0])
    direct, tokenizer = load_model(twin), Tokenizer(twin)
    for asked, (got, _) in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True):
        context, choice = (tokenizer.encode(text) for text in asked.values())
        logits = direct.start().score(context + choice)[len(context) - 1 : -1]
        assert float(got) == pytest.approx(-negative_log_likelihood(logits, choice).sum(), abs=1e-3)
