"""The tokenizer step: added tokens, tags, normalisation, the EOS and pad ids, and sampling."""

import json
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json, write_json
from npu_assets.config.runtime import Sampling
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.token_ids import read_default_sampling, read_token_ids
from support.tokenizers import write_bundle_tokenizer
from support.toys import CHAT_TEMPLATE, write_tokenizer

VOCABULARY = 400  # the toy's 384 tokens, and room for more
AS_SAVED = {"tokenizer_class": "PreTrainedTokenizerFast"}


@pytest.fixture
def write(tmp_path):
    """Write the tokenizer files of a toy whose JSON files are changed as given."""

    def run(**changes):
        write_tokenizer(tmp_path, 384)
        older = read_json(tmp_path / "tokenizer_config.json")
        del older["added_tokens_decoder"]
        write_json(tmp_path / "tokenizer_config.json", older)
        write_json(tmp_path / "config.json", {"vocab_size": VOCABULARY})
        for stem, change in changes.items():
            path = tmp_path / f"{stem}.json"
            path.write_text(json.dumps((read_json(path) if path.exists() else {}) | change))
        write_bundle_tokenizer(checkpoint=tmp_path, output=tmp_path / "out")
        return read_token_ids(tmp_path / "out")

    return run


TEXT_ID = 40  # a letter


@pytest.mark.parametrize(
    ("generation", "config", "settings", "eos"),
    [
        (1, TEXT_ID, {}, [1]),
        ([4, 1], 5, {}, [1, 4]),
        (1, 1, {"eos_token": "<|start|>"}, [1]),
        (4, 5, {}, [1, 4]),  # without the end of a turn, no reply would stop
        (4, 5, {"chat_template": None}, [4]),
        (None, [5, 1], {}, [1, 5]),
        (None, TEXT_ID, {}, [1]),
        (TEXT_ID, 1, {"chat_template": None}, [TEXT_ID]),
    ],
)
def test_the_eos_of_generation_config_wins(write, generation, config, settings, eos):
    files = {"generation_config": {"eos_token_id": generation}, "config": {"eos_token_id": config}}
    assert write(**files, tokenizer_config=settings).eos == eos


@pytest.mark.parametrize(
    ("given", "sampling"),
    [
        ({}, {}),
        ({"do_sample": False, "temperature": 0.7, "top_k": 9}, {}),
        ({"temperature": 0.7, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"do_sample": True, "top_k": None}, {"temperature": 1, "top_k": 50, "top_p": 1}),
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 0, "top_p": 0.9},
            {"temperature": 0.6, "top_k": VOCABULARY, "top_p": 0.9},
        ),
    ],
)
def test_sampling_is_what_generate_would_do(write, tmp_path, given, sampling):
    write(generation_config=given)
    assert read_default_sampling(tmp_path / "out") == Sampling(**sampling)


def test_the_state_of_a_training_run_is_not_shipped(write, tmp_path):
    write_tokenizer(tmp_path, 384)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    text = "the rain in the north " * 9
    whole = saved.encode(text).ids
    saved.enable_truncation(8)
    saved.enable_padding(length=500, pad_token="<|start|>")
    saved.model.dropout = 0.5
    write(tokenizer=json.loads(saved.to_str()), tokenizer_config=AS_SAVED)
    shipped = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    assert shipped.encode(text).ids == whole


@pytest.mark.parametrize(
    "changes",
    [
        {"tokenizer_config": {"added_tokens_decoder": {"384": {"content": "<new>"}}}},
        {"tokenizer_config": {"additional_special_tokens": ["<new>"]}},
        {"tokenizer_config": {"extra_special_tokens": ["<new>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"marker": "<new>"}}},
        {"tokenizer_config": {"image_token": {"content": "<new>"}}},
        {"added_tokens": {"<new>": 384}},
        {"special_tokens_map": {"sep_token": "<new>"}},
        {"special_tokens_map": {"additional_special_tokens": [{"content": "<new>"}]}},
    ],
)
def test_a_token_of_any_file_is_one_id_in_every_runtime(write, tmp_path, changes):
    write(**changes)
    tokenizer = GenaiTokenizer(tmp_path / "out")
    in_genie = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    assert in_genie.encode("<new>").ids == tokenizer.encode_in_genai("<new>") == [384]


def test_an_earlier_bundle_keeps_the_tokens_that_only_its_config_lists(write, tmp_path):
    write(tokenizer_config={"added_tokens_decoder": {"384": {"content": "<new>"}}})
    shutil.copyfile(tmp_path / "tokenizer.json", tmp_path / "out/tokenizer.json")
    assert GenaiTokenizer(tmp_path / "out").encode("<new>") == [384]


def test_a_token_that_the_model_has_no_row_for_is_refused_only_if_chats_hold_it(write, tmp_path):
    settings = {"additional_special_tokens": ["<new>"]}
    write(config={"vocab_size": 384}, tokenizer_config=settings)
    assert max(GenaiTokenizer(tmp_path / "out").encode("<new>")) < 384
    with pytest.raises(BuildError, match="writes the token '<new>'"):
        write(config={"vocab_size": 384}, tokenizer_config=settings | {"chat_template": "<new>"})


def test_the_tokenizers_class_decides_its_steps(write, tmp_path):
    """Qwen's normalises to NFC, whatever tokenizer.json says."""
    write(config={"model_type": "qwen2"})
    tokenizer = GenaiTokenizer(tmp_path / "out")
    assert tokenizer.encode("e\u0301") == tokenizer.encode("é")


@pytest.mark.parametrize(
    ("model_type", "declared", "text", "words"),
    [
        ("granitemoehybrid", "GPT2Tokenizer", "2025", 2),
        ("llama", "GPT2Tokenizer", "2025", 1),
        ("smolvlm", "GPT2Tokenizer", "2025", 2),
        ("idefics3", "GPT2Tokenizer", "2025", 1),
        ("qwen3_5_text", "Qwen2Tokenizer", "हिन्दी", 1),
        ("qwen3_5_text", "Qwen3_5Tokenizer", "हिन्दी", 1),
        ("qwen3", "Qwen2Tokenizer", "हिन्दी", 4),
    ],
)
def test_a_family_overrules_the_class_that_its_checkpoints_declare(
    write, tmp_path, model_type, declared, text, words
):
    digits = {"type": "Split", "pattern": {"Regex": r"\p{N}{1,3}"}, "behavior": "Isolated"}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    steps = [digits | {"invert": False}, to_bytes | {"use_regex": False}]
    config = {"model_type": model_type}
    if model_type in ("smolvlm", "idefics3"):
        config["text_config"] = {"vocab_size": VOCABULARY, "num_hidden_layers": 1}
    write(
        config=config,
        tokenizer={"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}},
        tokenizer_config={"tokenizer_class": declared},
    )
    assert len(GenaiTokenizer(tmp_path / "out").own.pre_tokenizer.pre_tokenize_str(text)) == words


def test_genai_splits_off_digits_as_the_checkpoint_does(write, tmp_path):
    steps = tokenizers.pre_tokenizers
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = steps.ByteLevel(add_prefix_space=False)
    text = "if x:\n    12 + 345\n\n 6 it's ３½"
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=steps.ByteLevel.alphabet())
    own.train_from_iterator([text], trainer)
    unsplit = own.encode(text).ids
    own.pre_tokenizer = steps.Sequence([steps.Digits(individual_digits=True), own.pre_tokenizer])
    saved = json.loads(own.to_str())
    changes = {key: saved[key] for key in ("model", "pre_tokenizer", "added_tokens")}
    write(tokenizer=changes | {"post_processor": None}, tokenizer_config=AS_SAVED)
    tokenizer = GenaiTokenizer(tmp_path / "out")
    assert tokenizer.encode_in_genai(text) == own.encode(text).ids != unsplit
    assert tokenizer.encode(text) == own.encode(text).ids


def test_tags_survive_decoding_and_the_frame_of_a_turn_does_not(write, tmp_path):
    tags = ["<act>", "</act>", "<think>"]
    template = "<think>" + CHAT_TEMPLATE
    write(tokenizer_config={"additional_special_tokens": tags, "chat_template": template})
    tokenizer = GenaiTokenizer(tmp_path / "out")
    reply = "<think>a<act>{}</act>"
    assert tokenizer.decode(tokenizer.encode(f"<|start|>{reply}<|eos|>")) == reply


@pytest.mark.parametrize("steps", [["NFC"], ["NFD"], ["NFKC"], ["NFKD", "NFC"], ["NFC", "NFKD"]])
def test_programs_make_up_for_the_normaliser_that_genai_skips(write, tmp_path, steps):
    marker = "<\uff5cturn\uff5c>"  # NFKC would turn its bars into ASCII
    normalizer = {"type": "Sequence", "normalizers": [{"type": step} for step in steps]}
    named = AS_SAVED | {"additional_special_tokens": [marker]}
    write(tokenizer={"normalizer": normalizer}, tokenizer_config=named)
    tokenizer = GenaiTokenizer(tmp_path / "out")

    @settings(max_examples=25)
    @given(
        st.lists(st.sampled_from([*"eé\u0301\u0323 \ufb01\u212bが\u3099한ำ", marker])).map("".join)
    )
    def agrees(text):
        assert tokenizer.encode_in_genai(text) == tokenizer.encode(text)

    agrees()


def test_the_pad_is_the_checkpoints_own_or_else_its_eos(write, tmp_path):
    assert write(config={"pad_token_id": -1}).pad == 1
    shutil.rmtree(tmp_path / "out")
    assert write(tokenizer_config={"pad_token": "<|start|>"}).pad == 2


def test_a_missing_special_tokens_map_is_generated(write, tmp_path):
    write(tokenizer_config={"eos_token": {"content": "<|eos|>", "lstrip": False}})
    roles = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "unk_token": "<|bos|>"}
    assert read_json(tmp_path / "out/special_tokens_map.json") == roles


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"config": {"eos_token_id": 400}}, r"EOS ids are \[1, 400\]"),
        ({"generation_config": {"do_sample": True, "top_p": 3}}, "config.json has top_p"),
        ({"tokenizer_config": {"eos_token": None}}, r"EOS ids are \[\]"),
        ({"config": {"eos_token_id": "two"}}, "damaged"),
        ({"config": {"bos_token_id": "x"}, "tokenizer_config": {"bos_token": None}}, "damaged"),
        ({"tokenizer": {"model": None}}, "damaged"),
        ({"tokenizer_config": {"chat_template": 7}}, "damaged"),
    ],
)
def test_damaged_files_are_named(write, changes, words):
    with pytest.raises(BuildError, match=words):
        write(**changes)


def test_llamas_own_files_give_its_three_ends(samples, tmp_path):
    """The samples lack tokenizer.json; its special tokens are listed in tokenizer_config.json."""
    for path in (samples / "hf-config/Llama-3.2-3B-Instruct").glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    special = read_json(tmp_path / "tokenizer_config.json")["added_tokens_decoder"]
    added = [{"id": int(key), **token} for key, token in special.items()]
    model = {"type": "BPE", "vocab": {f"t{i}": i for i in range(128000)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    write_bundle_tokenizer(checkpoint=tmp_path, output=tmp_path / "out")
    ids = read_token_ids(tmp_path / "out")
    assert (ids.bos, sorted(ids.eos)) == (128000, [128001, 128008, 128009])
