"""Toy vision-language models go through the real compiler, and each new check can fail."""

import json
import shutil
import socket
from functools import partial

import numpy as np
import onnx
import openai
import pytest
from safetensors.numpy import load_file

import npu_assets
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import read_manifest
from npu_assets.bundle.results import read_checks
from npu_assets.config.load import load_config
from npu_assets.flow.input_checks import check_inputs
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import make_plan
from npu_assets.runtimes.structure import check_llm_structure
from npu_assets.text.chat_settings import ChatSettings
from npu_assets.text.chat_template import Conversation
from npu_assets.vision import twin_level, twin_recording
from npu_assets.vision.chat import PictureChat
from npu_assets.vision.prompts import make_question
from support.adapters import write_lora
from support.cards import run_python_programs
from support.projects import TOY, Project
from support.served import serving
from support.toys import write_toy
from support.vision import (
    CONFIGS,
    TOY_VISION,
    draw_picture,
    encode_picture,
    make_data_url,
    silence_partial_characters,
    write_pictures,
    write_vision_toy,
)

OWN = TOY_VISION | {"calibration": "seen", "calibration_tokens": 256}
BRIEF = {"data": "unseen", "depth": "brief"}
ENTRIES = {
    "smol": OWN
    | {"checkpoint": "idefics3", "image_tiles": 4, "weight_sharing": False, "devices": ["here"]}
    | {"validation": {"data": "unseen", "tasks": "tasks.jsonl"}},
    "qwen3": OWN
    | {"checkpoint": "qwen3_vl", "layers_per_part": 2, "weight_sharing": False}
    | {"validation": {"data": "unseen"}},
    "qwen25": OWN | {"checkpoint": "qwen2_5_vl", "adapter": "lora", "validation": BRIEF},
}
QUESTION = "Describe this picture."


@pytest.fixture(scope="module")
def built(once):
    def make(folder):
        project = Project(folder)
        for family in CONFIGS:
            silence_partial_characters(write_vision_toy(folder / family, family))
        adapted = "visual.blocks.1.attn.qkv", "visual.merger.mlp.2", "model.layers.0.mlp.up_proj"
        write_lora(folder / "lora", load_file(folder / "qwen2_5_vl/model.safetensors"), adapted)
        write_pictures(folder / "seen", range(6))
        write_pictures(folder / "unseen", range(10, 13))
        task = {"prompt": "Is it red?", "image": "unseen/10.png"}
        tasks = [
            task | {"choices": ["yes", "no"], "answer": "no"},
            task | {"contains": "no", "max_tokens": 3},
            task | {"regex": "yes|no", "constrained": True, "max_tokens": 4},
        ]
        (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
        project.configure(ENTRIES, devices={"here": {"transport": "local", "emulator": True}})
        project.build(
            *(f"{kind}/{name}" for name in ENTRIES for kind in ("assets", "twins")), timeout=1800
        )

    return Project(once("vision", make))


def find_checks(project, name):
    return {check["name"]: check for check in project.report(name)["checks"]}


def find_result(project, rule, family="idefics3"):
    [found] = (path for path in project.folder.glob(f"build/{rule}/{family}-*") if path.is_dir())
    return found


def test_smolvlm_s_family_passes_under_both_runtimes_and_on_a_device(built):
    checks = find_checks(built, "smol")
    wanted = ("tower_links", "pictures", "tasks", "tower_replay", "agreement", "genie_agreement")
    assert {checks[name]["status"] for name in (*wanted, "here/agreement")} == {"passed"}
    assert "tower_2" in checks["here/replay"]["metrics"]["sqnr_db"]
    assert built.report("smol")["verdict"] == "emulated"
    assert [network.name for network in read_manifest(built / "assets/smol").networks] == [
        "decoder",
        "tower",
    ]
    assert (built / "reports/smol/report.html").read_text().count("data:image/jpeg;base64") >= 3


def test_a_constrained_task_about_a_picture_is_held_to_its_pattern(built):
    row = find_checks(built, "smol")["tasks"]["metrics"]["cases"][-1]
    assert {row["float"], row["quantized"]} <= {"yes", "no"}


def test_qwen_s_families_pass_and_say_why_they_go_without_genie(built):
    assert built.report("qwen3")["verdict"] == "emulated"
    for name in ("qwen3", "qwen25"):
        checks = find_checks(built, name)
        assert checks["pictures"]["status"] == checks["tower_replay"]["status"] == "passed"
        assert "M-RoPE" in read_manifest(built / f"assets/{name}").model["without"]["genie"]


@pytest.mark.parametrize("name", ["smol", "qwen3"])
def test_chat_and_the_programs_of_the_readme_give_one_answer(built, name):
    picture, asked = built / "unseen/10.png", ("--prompt", QUESTION, "--max-tokens", "4")
    in_float = find_checks(built, name)["pictures"]["metrics"]["samples"][0]["float"]
    wanted = built.cli("chat", f"twins/{name}", "--image", picture, *asked).strip()
    assert len(wanted) >= 4 and in_float.startswith(wanted)
    for folder in ("twins", "assets"):
        printed = run_python_programs(
            built / folder / name, picture, QUESTION, 4, having="vision.json"
        )
        assert set(printed) == {wanted}
    if name == "smol":
        assert len(printed) == 2
        through_genie = built.cli(
            "chat", "assets/smol", "--runtime", "genie", "--image", picture, *asked
        )
        assert wanted in through_genie.splitlines()


@pytest.mark.parametrize("name", ["smol", "qwen3"])
def test_a_later_turn_s_picture_gives_what_a_fresh_chat_gives(built, name):
    folder, pictures = built / f"twins/{name}", [draw_picture(20), draw_picture(21, 30, 50)]
    chat = PictureChat(folder, ChatSettings(), pictures={1: pictures})
    first, second = "".join(chat.reply("Hello.", 4)), "".join(chat.reply(QUESTION, 16))
    earlier = [make_question("Hello.", []), {"role": "assistant", "content": first}]

    def answer(shown):
        said = Conversation("", [*earlier, make_question(QUESTION, shown)])
        return "".join(chat.answer(said, 16))

    assert answer([draw_picture(22), draw_picture(23, 30, 50)]) != second
    assert answer(pictures).lstrip(" ") == second
    with pytest.raises(BuildError, match=r"context is full: .* for pictures"):
        answer(pictures * 9)


def test_other_rows_and_calibrated_pictures_fail_the_twin_level(built, tmp_path):
    in_float = shutil.copytree(find_result(built, "float_pictures"), tmp_path / "float")
    for number in range(3):
        np.savez(
            in_float / f"{number}_tiles.npz",
            *(~tile for tile in twin_level.load_tiles(in_float, number)),
        )
    twin_level.check(
        twin=built / "twins/smol",
        in_float=in_float,
        calibration=in_float,
        max_kl=0.02,
        max_task_drop=None,
        output=tmp_path / "checks.json",
    )
    failed = {
        check.name for check in read_checks(tmp_path / "checks.json") if check.status == "failed"
    }
    assert failed == {"pictures", "held_out_pictures"}


def test_a_tower_that_is_not_emulated_whole_says_so(built, tmp_path):
    replay = find_result(built, "tower_replay", "qwen3_vl")
    twin_recording.emulate_tower(
        bundle=built / "assets/qwen3", replay=replay, minutes=0, output=tmp_path / "checks.json"
    )
    found = {check.name: check.status for check in read_checks(tmp_path / "checks.json")}
    assert (found["tower_first_layers"], found["whole_model"]) == ("passed", "not_run")


def test_a_tower_that_differs_from_its_twin_fails_on_the_emulator(built, tmp_path):
    replay = shutil.copytree(find_result(built, "tower_replay"), tmp_path / "replay")
    case = dict(np.load(replay / "tower_2.npz"))
    np.savez(replay / "tower_2.npz", **case | {"out0": case["out0"][:, ::-1]})
    twin_recording.emulate_tower(
        bundle=built / "assets/smol", replay=replay, minutes=5, output=tmp_path / "checks.json"
    )
    _, check = read_checks(tmp_path / "checks.json")
    assert (check.name, check.status) == ("tower_replay", "failed") and "tower_2" in check.detail


def test_a_tower_with_a_constant_for_an_input_fails_to_load(built, tmp_path):
    bundle = shutil.copytree(built / "assets/smol", tmp_path / "bundle")
    wrapper = onnx.load(bundle / "tower.onnx")
    wrapper.graph.initializer.append(
        onnx.numpy_helper.from_array(
            np.zeros((16, 16, 3), np.uint8), wrapper.graph.input.pop().name
        )
    )
    onnx.save(wrapper, bundle / "tower.onnx")
    replay, output = find_result(built, "tower_replay"), tmp_path / "checks.json"
    twin_recording.emulate_tower(bundle=bundle, replay=replay, minutes=5, output=output)
    assert [(c.name, c.status) for c in read_checks(output)] == [("tower_loads", "failed")]


def test_chat_refuses_a_damaged_picture_and_tools_that_the_template_ignores(built, tmp_path):
    (tmp_path / "photo.jpg").touch()
    (tmp_path / "tools.json").write_text('[{"type": "function", "function": {"name": "look"}}]')
    ask = partial(built.cli, "chat", "twins/smol", "--prompt", "Hi.", succeeds=False)
    assert "photo.jpg is empty, damaged" in ask("--image", tmp_path / "photo.jpg")
    assert "tools" in ask("--tools", tmp_path / "tools.json")


def test_a_tower_whose_rows_have_another_encoding_fails_the_structure_level(built, tmp_path):
    bundle = shutil.copytree(built / "assets/qwen3", tmp_path / "bundle")
    wrapper = onnx.load(bundle / "tower.onnx")
    [scale] = (t for t in wrapper.graph.initializer if t.name == wrapper.graph.node[-1].input[1])
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(1), scale.name))
    onnx.save(wrapper, bundle / "tower.onnx")
    checks = {c.name: c for c in check_llm_structure(bundle, read_manifest(bundle), None, None)}
    assert checks["tower_links"].status == "failed"
    assert "encodes its rows by" in checks["tower_links"].detail


def test_a_short_embedding_table_fails_the_structure_level(built, tmp_path):
    bundle = shutil.copytree(built / "assets/qwen3", tmp_path / "bundle")
    (bundle / "embedding_table.raw").write_bytes(bytes(128))
    checks = check_llm_structure(bundle, read_manifest(bundle), None, None)
    assert next(check for check in checks if check.name == "tower_links").status == "failed"


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (TOY | {"image_tiles": 4}, "`image_tiles` is not for language models"),
        (TOY | {"task": "vision-language"}, "model_type must be one of"),
        (TOY | {"validation": {"tasks": "tasks.jsonl"}}, "has a picture"),
        (ENTRIES["qwen3"] | {"task": "text-generation"}, "Remove `task`"),
        (ENTRIES["qwen3"] | {"context_length": 32}, "context is full"),
        (ENTRIES["qwen3"] | {"calibration": "toy"}, "holds no picture"),
    ],
)
def test_a_faulty_entry_is_refused_before_any_job(built, tmp_path, monkeypatch, entry, words):
    for name in ("qwen3_vl", "seen", "unseen", "tasks.jsonl"):
        (tmp_path / name).symlink_to(built / name)
    write_toy(tmp_path / "toy")
    monkeypatch.chdir(tmp_path)
    config = load_config(overrides={"models": {"m": entry}})
    with pytest.raises(BuildError, match=words):
        check_inputs(make_plan(config.variants["m"], Pinboard(config, recording=False)))


def test_estimate_counts_the_tower(built):
    [estimate] = npu_assets.estimate("smol", workdir=built.folder)
    size = sum(path.stat().st_size for path in (built / "assets/smol").iterdir())
    assert size / 2 < estimate.bundle_mb * 1e6 < size * 2


def show(*pictures, text=QUESTION):
    """A user's message with pictures, or with the URLs given in their place."""
    urls = (p if isinstance(p, str) else make_data_url(encode_picture(p)) for p in pictures)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


@pytest.fixture(scope="module")
def client(built):
    with serving(built / "twins/smol", built / "twins/qwen3") as server, server.connect() as opened:
        yield opened


@pytest.mark.parametrize("name", ["smol", "qwen3"])
def test_the_server_reuses_its_cache_only_for_the_same_pictures(built, client, name):
    def ask(*messages, max_tokens=3):
        reply = client.chat.completions.create(
            model=name, messages=messages, max_tokens=max_tokens, logprobs=True
        )
        scores = [token.logprob for token in reply.choices[0].logprobs.content]
        return reply.usage.prompt_tokens_details.cached_tokens, scores

    first, other = show(draw_picture(30)), show(draw_picture(31))
    plain = {"role": "user", "content": "Hello."}
    later = {"role": "assistant", "content": "Yes."}, show(draw_picture(32, 30, 50), text="And?")
    found = []
    for earlier, opening in ((first, first), (first, other), (plain, plain)):
        ask(earlier, max_tokens=0)
        (cached, scores), (none, fresh) = ask(opening, *later), ask(opening, *later)
        assert (cached > 0, none) == (earlier is opening, 0)
        assert scores == pytest.approx(fresh, abs=0.01)
        found.append(scores)
    assert found[0] != pytest.approx(found[1], abs=0.01)


@pytest.mark.parametrize("name", ["smol", "qwen3"])
def test_the_server_answers_about_a_picture_as_chat_does(built, client, name):
    picture = draw_picture(30)
    chat = PictureChat(built / f"twins/{name}", ChatSettings(), pictures={0: [picture]})
    stream = client.chat.completions.create(
        model=name, messages=[show(picture)], max_tokens=3, stream=True
    )
    said = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert said.strip() == "".join(chat.reply(QUESTION, 3)).strip() != ""


def test_the_server_takes_only_sound_pictures_within_the_request(built, client):
    ask = partial(client.chat.completions.create, model="smol", max_tokens=1)
    path, small = built / "unseen/10.png", make_data_url(encode_picture(draw_picture(0)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for message, words in (
            *((show(named), "fetches no URL") for named in (url, path.as_uri(), str(path))),
            (show("data:image/png;base64,é"), "not valid base64"),
            (show(make_data_url(b"")), "empty, damaged or no picture"),
            (show(make_data_url(path.read_bytes()[:200])), "empty, damaged or no picture"),
            (show(small, text="<image>"), "Take that token out"),
            # The damaged picture is never reached.
            (show(*[small] * 20, make_data_url(b"")), "context is full"),
        ):
            with pytest.raises(openai.BadRequestError, match=words):
                ask(messages=[message])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert ask(messages=[show(small)]).usage.completion_tokens == 1
