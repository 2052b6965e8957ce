"""A checkpoint's sampling, normalisation, trimming and date, in the programs that users get."""

import re
import shutil
import subprocess
import sys
from datetime import datetime

import pytest

from npu_assets.base.files import read_json, write_json
from npu_assets.bundle.manifest import read_manifest
from npu_assets.config.chips import find_chip
from npu_assets.config.runtime import Runtime
from npu_assets.runtimes.card import write_card
from npu_assets.runtimes.genai.chat import Chat
from npu_assets.runtimes.genai.genai_config import CONFIG
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.runtimes.genai.twin import write_sampling_twin
from npu_assets.runtimes.genie import genie_config
from npu_assets.text.chat_settings import ChatSettings
from npu_assets.text.token_ids import FILES
from npu_assets.text.vocabulary import NORMALIZATION
from npu_runner.normalization import normalize
from support.tokenizers import write_bundle_tokenizer
from support.toys import CHAT_TEMPLATE

SAMPLING = {"temperature": 9.0, "top_k": 200, "top_p": 0.99, "repetition_penalty": 3.0}
MARKER = "<\uff5cday\uff5c>"  # NFKC would turn its bars into ASCII
TEMPLATE = (MARKER + "100% {{ strftime_now('%Y') }}" + CHAT_TEMPLATE).replace(
    "['content']", "['content'] | trim"
)
GENIE_THAT_ECHOES = """
#include <stdio.h>
int GenieDialogConfig_createFromJson(void) { return 0; }
int GenieDialog_create(void) { return 0; }
int GenieDialog_setMaxNumTokens(void) { return 0; }
int GenieDialog_free(void) { return 0; }
int GenieDialog_query(void *dialog, const char *text) { return fputs(text, stdout) < 0; }
"""


@pytest.fixture(scope="module")
def made(built, tmp_path_factory):
    """The toy's tokenizer files and card, had its checkpoint asked for all of those."""
    folder = tmp_path_factory.mktemp("text")
    toy = shutil.copytree(built / "toy", folder / "toy")
    changes = {
        "config": {"vocab_size": 385},
        "generation_config": {"do_sample": True, "min_p": 0.1, **SAMPLING},
        "tokenizer": {"normalizer": {"type": "NFKC"}},
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": TEMPLATE,
            "additional_special_tokens": [MARKER],
        },
    }
    for stem, change in changes.items():
        write_json(toy / f"{stem}.json", read_json(toy / f"{stem}.json") | change)
    write_bundle_tokenizer(checkpoint=toy, output=folder / "tokenizer")
    twin = shutil.copytree(built / "twins/toy", folder / "twin")
    for name in FILES:
        shutil.copyfile(folder / "tokenizer" / name, twin / name)
    write_card(twin, read_manifest(built / "assets/plain"), find_chip("x-elite"), toy)
    return folder


def program(made, language):
    card = (made / "twin/README.md").read_text()
    return re.search(rf"```{language}\n(.*?)```", card, re.DOTALL)[1]


def sampling_twin(built, made, output, **sampling):
    runtime = Runtime.model_validate({"sampling": sampling})
    given = {"twin": built / "twins/toy", "tokenizer": made / "tokenizer"}
    write_sampling_twin(**given, runtime=runtime, output=output)
    return output


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        ({"random_seed": 4}, {"do_sample": True, "random_seed": 4, **SAMPLING}),
        ({"top_p": 0.5}, {"do_sample": True, "top_p": 0.5, "top_k": 50}),
        ({"do_sample": False}, {"do_sample": False}),
    ],
)
def test_the_entrys_sampling_replaces_the_checkpoints(built, made, tmp_path, asked, wanted):
    search = read_json(sampling_twin(built, made, tmp_path / "twin", **asked) / CONFIG)["search"]
    assert search == {"max_length": 64, "past_present_share_buffer": True, **wanted}


def test_chat_samples_and_checks_stay_greedy(built, made, tmp_path):
    def checked(model):
        (session := model.start()).append([9, 10, 11])
        return list(session.generate(20))

    greedy = load_model(built / "twins/toy")
    sampled = load_model(sampling_twin(built, made, tmp_path / "twin", random_seed=1))
    assert checked(sampled) == checked(greedy)
    assert len({"".join(Chat(m, ChatSettings()).reply("Hi", 20)) for m in (sampled, greedy)}) == 2


def test_genie_gets_the_checkpoints_sampling(built, made, tmp_path):
    found = {"checkpoint": built / "toy", "tokenizer": made / "tokenizer"}
    found["metadata"] = next((built / "build/inspect").glob("[!.]*"))
    found["layout"] = next((built / "build/layout").glob("[!.]*.json"))
    asked = {"chip": find_chip("x-elite"), "runtime": Runtime(), "required": True}
    genie_config.write_config(**found, **asked, output=tmp_path / "genie")
    sampler = read_json(tmp_path / "genie/genie_config.json")["dialog"]["sampler"]
    assert (sampler["temp"], sampler["top-k"], sampler["top-p"]) == (9, 200, 0.99)
    assert sampler["token-penalty"]["repetition-penalty"] == 3


def test_the_python_program_and_the_device_check_normalise(made):
    question, tokenizer = "Cafe\u0301 \ufb01n", GenaiTokenizer(made / "twin", dated=True)
    code = program(made, "python").partition("generator, stream =")[0]
    code = code.replace("Where is Paris?", question) + "print(tokenizer.encode(prompt).tolist())"
    ran = subprocess.check_output([sys.executable, "-c", code], cwd=made / "twin", text=True)
    assert ran.splitlines()[-1] == str(tokenizer.ask(question))
    assert normalize(MARKER + question, tokenizer.settings[NORMALIZATION]) == MARKER + "Café fin"


def test_the_card_names_what_it_cannot_apply_and_normalises_in_every_language(made):
    assert "applies the checkpoint's `min_p`" in (made / "twin/README.md").read_text()
    assert "NormalizationForm.FormKC" in program(made, "csharp")
    assert "Normalizer.Form.NFKC" in program(made, "java")


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_the_c_program_trims_and_dates_as_the_template_does(made, tmp_path):
    (tmp_path / "chat.c").write_text(program(made, "c"))
    (tmp_path / "genie.c").write_text(GENIE_THAT_ECHOES)
    (tmp_path / "genie_config.json").write_text("{}")
    subprocess.run(["cc", "chat.c", "genie.c", "-o", "chat"], cwd=tmp_path, check=True)
    sent = subprocess.check_output(["./chat", "\u3000 a b\u00a0\n"], cwd=tmp_path).decode()
    opening = f"{MARKER}100% {datetime.now().year}<|bos|>"
    assert sent == opening + "<|start|>user\na b<|eos|>\n<|start|>assistant\n\n"
