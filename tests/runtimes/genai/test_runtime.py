"""`runtime:` settings and the model card, in the real GenAI and QNN provider."""

import re
import subprocess
import sys

import pytest

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import read_manifest
from npu_assets.config.chips import find_chip
from npu_assets.config.runtime import Runtime
from npu_assets.llm.decoder_network import read_network
from npu_assets.runtimes.card import write_card
from npu_assets.runtimes.genai.genai_config import CONFIG, write_config
from support.device_rig import AWKWARD, altered, by_name, failures
from support.projects import TOY, Project, rules_in

SHARED_MEMORY = "enable_htp_shared_memory_allocator"
EVERYTHING = {
    "htp_performance_mode": "sustained_high_performance",
    "qnn_context_priority": "high",
    "rpc_control_latency": 100,
    "device_id": 0,
    "htp_reused_io_limit_mb": 64,
    SHARED_MEMORY: True,
    "device_filtering_options": {"hardware_device_type": "NPU"},
    "log_level": "warning",
    "sampling": {"temperature": 5, "random_seed": 1},
    "low_memory": True,
}


@pytest.fixture
def configured(built, tmp_path):
    """A copy of a built bundle, with the config and card that other settings would give."""

    def make(name="plain", **settings):
        runtime = Runtime.model_validate(settings)
        with altered(built / f"assets/{name}", tmp_path / "bundle") as bundle:
            manifest = read_manifest(bundle)
            layouts = (built / "build/layout").glob("*.json")
            layout = next(p for p in layouts if read_network(p).token[0].binary in manifest.files)
            tokenizer = next((built / "build/tokenizer").glob("*/tokenizer.json")).parent
            write_config(
                layout=layout,
                tokenizer=tokenizer,
                stages=bundle,
                runtime=runtime,
                output=bundle / CONFIG,
            )
            manifest.settings["runtime"] = runtime.model_dump()
            manifest.source["checkpoint"] = f"{AWKWARD}|\n# x"
            write_card(bundle, manifest, find_chip("x-elite"), built / "toy")
        return bundle

    return make


def run_snippet(bundle, *replacements):
    """All the card's Python, with a short reply."""
    code = "".join(
        re.findall(r"```python\n(.*?)```", (bundle / "README.md").read_text(), re.DOTALL)
    )
    for old, new in [("max_length=64", "max_length=36"), *replacements]:
        assert old in code
        code = code.replace(old, new)
    ran = subprocess.run([sys.executable, "-c", code], cwd=bundle, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran


def test_every_setting_reaches_the_config_and_passes_the_checks(configured, validate):
    bundle = configured(**EVERYTHING)
    config = files.read_json(bundle / CONFIG)
    decoder = config["model"]["decoder"]
    assert decoder["session_options"]["log_severity_level"] == 2
    assert decoder["session_options"]["provider_options"][0]["QNN"] == {
        "backend_type": "htp",
        "htp_performance_mode": "sustained_high_performance",
        "qnn_context_priority": "high",
        "rpc_control_latency": "100",
        "device_id": "0",
        "htp_reused_io_limit_mb": "64",
        "enable_htp_shared_memory_allocator": "1",
        "device_filtering_options": {"hardware_device_type": "npu"},
    }
    assert config["search"].items() >= {"do_sample": True, "temperature": 5, "top_k": 50}.items()
    stages = decoder["pipeline"][0]
    released = [
        list(stages)[s["reset_session_idx"]] for s in stages.values() if "reset_session_idx" in s
    ]
    assert released == [name for name in stages if name.startswith("prompt")]
    result = validate({"transport": "local", "emulator": True}, bundle=bundle, replay=None)
    assert result["verdict"] == "emulated", failures(result)
    assert by_name(result["checks"])["agreement"]["metrics"]["top1"] > 0.8


def test_the_provider_knows_every_option_that_we_write():
    import onnxruntime_qnn

    with open(onnxruntime_qnn.get_library_path(), "rb") as library:  # noqa: PTH123
        content = library.read()
    for option in Runtime.model_validate(EVERYTHING).provider_options():
        assert f"{option}\0".encode() in content


def test_chat_takes_several_turns_with_released_stages_and_device_only_settings(configured):
    bundle = configured(**EVERYTHING | {"log_level": None})
    turns = ("--prompt", "a", "--prompt", "b\udcff")  # and a byte that is no UTF-8
    assert Project(bundle.parent).cli("chat", bundle, *turns, "--max-tokens", 2).strip()


def test_low_memory_is_refused_with_shared_weights(configured, project, built):
    with pytest.raises(BuildError, match="weight_sharing: false"):
        configured("toy", low_memory=True)
    entry = TOY | {"checkpoint": str(built / "toy"), "runtime": {"low_memory": True}}
    project.configure({"toy": entry})
    output = project.fail("assets/toy")
    assert "runtime.low_memory would free weights" in output
    assert not rules_in(output)


@pytest.mark.parametrize("low_memory", [False, True])
def test_the_card_opens_with_a_program_that_answers(configured, built, low_memory):
    bundle = configured(low_memory=low_memory)
    assert "```python" in "".join((bundle / "README.md").read_text().splitlines()[:9])
    reply = built.cli("chat", "twins/toy", "--prompt", "Where is Paris?", "--max-tokens", 1)
    assert reply.strip() and reply.strip() in run_snippet(bundle).stdout


def test_the_cards_program_puts_the_wheels_skel_before_the_devices(configured, monkeypatch):
    import onnxruntime_qnn

    monkeypatch.setenv("ADSP_LIBRARY_PATH", "/usr/lib/rfsa/adsp")
    stop = ('model = og.Model(".")', 'print(os.environ["ADSP_LIBRARY_PATH"]); raise SystemExit')
    printed = run_snippet(configured(), stop).stdout.strip()
    assert printed == f"{onnxruntime_qnn.LIB_DIR_FULL_PATH};/usr/lib/rfsa/adsp"


def test_the_cards_genie_steps_name_the_skel_on_every_system(configured):
    card = (configured() / "README.md").read_text()
    assert 'ADSP_LIBRARY_PATH="$LIB" ./chat' in card
    assert r'$env:ADSP_LIBRARY_PATH = "$SDK\lib\hexagon-v73\unsigned"' in card
    pushed = re.findall(r"adb push .*/(hexagon\S+)", card)
    assert pushed == ["hexagon-v73/unsigned/libQnnHtpV73Skel.so"]


def test_the_cards_switch_reaches_the_provider(configured):
    """The provider's only sign of having read a mode is its complaint about a wrong one."""
    device_only = ("device_filtering_options", "htp_reused_io_limit_mb", SHARED_MEMORY)
    bundle = configured(**{key: EVERYTHING[key] for key in EVERYTHING if key not in device_only})
    wrong = ('"htp_performance_mode", "power_saver"', '"htp_performance_mode", "x"')
    assert "ParseHtpPerformanceMode" in run_snippet(bundle, wrong).stderr
    assert not re.search("Parse|Invalid", run_snippet(bundle).stderr)


def test_the_card_marks_what_was_not_run_and_keeps_text_as_text(configured):
    card = (configured() / "README.md").read_text()
    assert "## GenAI from C#\n\n**Not run.**" in card
    assert "## GenAI from Java on Android\n\n**Not run.**" in card
    assert f"| Source: checkpoint | `` {AWKWARD}\\|\\n# x `` |\n" in card


def test_a_second_turn_reloads_released_stages_and_computes_the_same(configured, built):
    code = (
        "import sys, pathlib; from npu_assets.runtimes.genai.loading import load_model\n"
        "session = load_model(pathlib.Path(sys.argv[1])).start()\n"
        "for turn in ([9, 10, 11], [12, 13]):\n"
        "    session.append(turn); session.force(20); print('logits', session.logits().tolist())"
    )
    whole, released = (
        re.findall("logits.*", subprocess.check_output([sys.executable, "-c", code, b], text=True))
        for b in (built / "assets/plain", configured(low_memory=True))
    )
    assert len(whole) == 2
    assert released == whole


def test_the_python_of_a_weight_shared_bundle_stops_before_the_emulator_would_crash(built):
    bundle = built / "assets/toy"
    code = re.search(r"```python\n(.*?)```", (bundle / "README.md").read_text(), re.DOTALL)[1]
    result = subprocess.run([sys.executable, "-c", code], cwd=bundle, capture_output=True)
    assert result.returncode == 1 and b"needs a Snapdragon" in result.stderr
