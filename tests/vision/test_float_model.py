"""The float model and the reading of pictures and chats, with no compiler."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from golden.write_vision_golden import CASES, GOLDEN, PICTURES, ROWS, make_messages
from npu_assets import cli
from npu_assets.base.errors import BuildError
from npu_assets.models.adapted import adapt
from npu_assets.text import tokenizer_files
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.validate.text_kinds import encode_text_kinds
from npu_assets.vision.chats import Chat, read_chats, read_picture_tasks
from npu_assets.vision.float_answers import FloatModel
from npu_assets.vision.prompts import list_pictures, read_picture
from support.adapters import write_lora
from support.vision import TOY_VISION, draw_picture, encode_picture, make_data_url, write_vision_toy


def open_model(checkpoint, tiles=1):
    tokenizer = checkpoint.with_name(f"{checkpoint.name}-tokenizer")
    tokenizer_files.write(checkpoint=checkpoint, output=tokenizer)
    return FloatModel(checkpoint, tokenizer, 192, tiles)


def answer(model):
    chat = Chat(
        "", make_messages(*(encode_picture(draw_picture(*picture)) for picture in PICTURES))
    )
    [(case, _, images)] = model.answer([chat])
    reply = case["reply"][:ROWS]
    return case["tokens"] + reply, model.score(case["tokens"], reply[:-1], images)


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_logits_are_those_of_transformers(case, tmp_path):
    family, tiles = CASES[case]
    tokens, logits = answer(open_model(write_vision_toy(tmp_path / family, family), tiles))
    with np.load(GOLDEN) as golden:
        assert tokens == golden[f"{case}-tokens"].tolist()
        np.testing.assert_allclose(logits, golden[f"{case}-logits"], atol=2e-4)


def test_an_adapter_on_the_tower_and_the_decoder_gives_the_merged_model(tmp_path):
    base, merged = (write_vision_toy(tmp_path / name, "idefics3") for name in ("base", "merged"))
    modules = (
        "model.vision_model.encoder.layers.0.mlp.fc1",
        "model.connector.modality_projection.proj",
        "model.text_model.layers.1.self_attn.v_proj",
    )
    weights = write_lora(tmp_path / "lora", load_file(base / "model.safetensors"), modules)
    save_file(weights, merged / "model.safetensors")
    adapt(checkpoint=base, adapter=tmp_path / "lora", output=tmp_path / "adapted")
    got, wanted, plain = (answer(open_model(f))[1] for f in (tmp_path / "adapted", merged, base))
    np.testing.assert_allclose(got, wanted, atol=2e-4)
    assert np.abs(got - plain).max() > 0.01


def test_a_template_that_takes_only_parts_keeps_plain_text(tmp_path):
    tokenizer_files.write(
        checkpoint=write_vision_toy(tmp_path / "toy", "idefics3"), output=tmp_path / "out"
    )
    tokenizer = Tokenizer(tmp_path / "out")
    assert tokenizer.own.decode(tokenizer.ask("Hello")) == "User: Hello\nAssistant:"
    kinds = encode_text_kinds(tokenizer, 64, only_chats=True)
    assert {tokens[0] for tokens in kinds.values()} == {tokenizer.own.token_to_id("<|bos|>")}
    assert tokenizer.own.decode(kinds["a repeated word"]).startswith("User: tick tick")


def test_a_picture_is_read_as_a_viewer_shows_it():
    picture = draw_picture(0)
    clear = Image.new("RGBA", (4, 4), (9, 9, 9, 0))
    assert np.all(np.asarray(read_picture(encode_picture(clear))) == 255)
    for grey in (np.uint16(100 * 257), np.uint16(100), np.int32(100), np.float32(100 / 255)):
        deep = Image.fromarray(np.full((4, 4), grey))
        assert np.all(np.asarray(read_picture(encode_picture(deep, "tiff"))) == 100)
    for other in (
        encode_picture(picture.convert("CMYK"), "jpeg"),
        encode_picture(picture.quantize(), "gif"),
    ):
        assert np.abs(np.asarray(read_picture(other), int) - picture).mean() < 8


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty, damaged or no picture"),
        (encode_picture(draw_picture(0), "jpeg")[:700], "empty, damaged or no picture"),
        (encode_picture(draw_picture(0), "avif").replace(b"av01", b"av02"), "damaged"),
        (encode_picture(Image.new("1", (2000, 2))), "times as long as it is wide"),
        (encode_picture(Image.new("1", (12000, 11000))), "128 megapixels"),
    ],
    ids=["empty", "cut", "avif", "strip", "huge"],
)
def test_a_faulty_picture_is_refused_by_name(tmp_path, content, words):
    (tmp_path / "photo.jpg").write_bytes(content)
    with pytest.raises(BuildError, match=f"photo.jpg .*{words}"):
        read_picture(tmp_path / "photo.jpg")


def test_chats_name_their_pictures_as_trainers_and_servers_do(tmp_path):
    draw_picture(0).save(tmp_path / "a.png")
    url = make_data_url((tmp_path / "a.png").read_bytes())
    text = {"type": "text", "text": "What is it?"}

    def ask(part):
        return {"messages": [{"role": "user", "content": [part, text]}]}

    lines = [
        ask({"type": "image", "path": "a.png"}),
        ask({"type": "image_url", "image_url": {"url": url}}),
        ask({"type": "image"}) | {"images": ["a.png"]},
        {"prompt": "What is it?", "image": "a.png"},
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for chat in read_chats(tmp_path / "chats.jsonl"):
        [picture] = list_pictures(chat.open().messages)
        assert np.array_equal(picture, draw_picture(0)) and chat.question == "What is it?"
    (tmp_path / "chats.jsonl").write_text(
        json.dumps(ask({"type": "image", "url": "https://a.invalid/b"}))
    )
    with pytest.raises(BuildError, match=r"chats\.jsonl:1: .* is not fetched"):
        read_chats(tmp_path / "chats.jsonl")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"audio": "a.wav"}, "do not go with pictures"),
        ({"prompt": [{"type": "video", "path": "a.mp4"}]}, "'video' has no text or picture"),
    ],
)
def test_a_task_with_what_the_model_cannot_take_is_refused(tmp_path, changes, words):
    line = {"prompt": "Is it red?", "image": "a.png", "contains": "no"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(line | changes))
    with pytest.raises(BuildError, match=words):
        read_picture_tasks(tmp_path / "tasks.jsonl")


def test_estimate_gives_qualcomm_s_time_for_a_tower_that_it_publishes(project, monkeypatch, capsys):
    path = write_vision_toy(project / "qwen", "qwen3_vl") / "config.json"
    config = json.loads(path.read_text())
    config["vision_config"] |= {"hidden_size": 1024, "patch_size": 16}
    path.write_text(json.dumps(config))
    entry = TOY_VISION | {"checkpoint": "qwen"}
    project.configure({"a": entry | {"chip": "ventuno-q"}, "b": entry | {"chip": "rb3-gen2"}})
    monkeypatch.chdir(project.folder)
    assert cli.main(["estimate", "a", "b"]) == 0
    printed = capsys.readouterr().out
    assert "that of a, Qualcomm publishes 139 ms" in printed and "that of b" not in printed
