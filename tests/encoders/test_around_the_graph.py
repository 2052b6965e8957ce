"""What surrounds the graph does as sentence-transformers does, and finds the words of any text."""

import json

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import npu_assets
from npu_assets.base.errors import BuildError
from npu_assets.encoders.export import add_sentence_modules
from npu_assets.encoders.sentence_modules import read_sentence_modules
from npu_assets.encoders.texts import list_built_in_texts
from npu_runner.encoder.answers import find_entities
from npu_runner.encoder.pictures import preprocess
from npu_runner.encoder.pooling import pool
from npu_runner.encoder.text import TextEncoder

OWN, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
IDENTITY = "torch.nn.modules.linear.Identity"
STATES = np.array([[1.0, 0, 0], [5, 8, 0]])


def list_modules(*kinds):
    return {"modules.json": [{"type": f"models.{kind}", "path": kind} for kind in kinds]}


POOLED = list_modules("Transformer", "Pooling", "Normalize") | {"Pooling/config.json": {}}
DENSE = POOLED | list_modules("Transformer", "Pooling", "Dense")


def describe(folder, task, saved):
    """Return task.json for a checkpoint with these files."""
    for name, content in ({"config.json": {}} | saved).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    settings = {"text": {"length": 16}, "activation": "sigmoid"}
    add_sentence_modules(settings, read_sentence_modules(folder, None, task), folder)
    return json.loads((folder / "task.json").read_text())


def make_tokenizer(pieces):
    """Like Llama's, it takes a whole text for one word."""
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("?", *pieces)], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    return tokenizer


@pytest.mark.parametrize(
    ("saved", "activation"),
    [
        ({}, "sigmoid"),
        ({OWN: {"model_type": "CrossEncoder", "activation_fn": IDENTITY}}, "none"),
        ({"config.json": {"sentence_transformers": {"activation_fn": IDENTITY}}}, "none"),
        ({"config.json": {"sbert_ce_default_activation_function": IDENTITY}}, "none"),
    ],
)
def test_a_rerankers_activation_is_found_wherever_it_was_saved(tmp_path, saved, activation):
    assert describe(tmp_path, "reranking", saved)["activation"] == activation


def test_a_rerankers_prompt_goes_before_the_query_alone(tmp_path):
    own = {"model_type": "CrossEncoder", "prompts": {"q": "ask "}, "default_prompt_name": "q"}
    settings = describe(tmp_path, "reranking", {OWN: own})
    make_tokenizer(["▁ask", "▁a", "▁b"]).save(str(tmp_path / "tokenizer.json"))
    encoder = TextEncoder(tmp_path, settings["text"])
    assert encoder.tokenize(["a", "b"]).encoding.tokens == ["▁ask", "▁a", "▁b"]
    with pytest.raises(ValueError, match="not valid UTF-8"):
        encoder.tokenize(["a", "caf\udce9"])


@pytest.mark.parametrize(
    ("saved", "embedding"),
    [
        ({}, [3, 4, 0]),
        ({"config.json": {"architectures": ["Qwen3ForCausalLM"]}}, [5, 8, 0]),
        (POOLED, [0.6, 0.8, 0]),
        (POOLED | {OWN: {"truncate_dim": 1}}, [0.6]),
    ],
)
def test_states_are_pooled_as_sentence_transformers_would(tmp_path, saved, embedding):
    modules = describe(tmp_path, "embedding", saved)["modules"]
    assert pool(STATES, modules, {}) == pytest.approx(embedding)


def test_prompts_that_are_no_default_are_listed_and_not_applied(tmp_path):
    own = {"prompts": {"query": "query: ", "document": ""}, "default_prompt_name": None}
    text = describe(tmp_path, "embedding", POOLED | {OWN: own})["text"]
    assert (text["prompt"], text["named_prompts"]) == ("", {"query": "query: "})


@pytest.mark.parametrize(
    ("task", "saved", "words"),
    [
        ("embedding", POOLED | {OWN: {"model_type": "CrossEncoder"}}, "A CrossEncoder of"),
        ("embedding", DENSE | {"Dense/config.json": {"use_residual": True}}, "use_residual"),
        ("embedding", POOLED | {TRANSFORMER: {"modality_config": {"message": {}}}}, "template"),
        ("embedding", POOLED | {TRANSFORMER: {"processing_kwargs": {"text": {}}}}, "kwargs"),
        ("reranking", {"config.json": {"sbert_ce_default_activation_function": "nn.Tanh"}}, "Tanh"),
    ],
)
def test_what_a_bundle_would_get_wrong_is_refused(tmp_path, task, saved, words):
    with pytest.raises(BuildError, match=f"{words}.*source: onnx"):
        describe(tmp_path, task, saved)


@pytest.mark.parametrize(
    ("text", "tags", "entities"),
    [
        ("to Oban now", {"▁to": 0, "▁Ob": 1, "an": 0, "▁now": 0}, ["Oban"]),
        ("to  Oban Bay", {"▁to": 0, "▁": 0, "▁Ob": 1, "an": 0, "▁Bay": 2}, ["Oban Bay"]),
        ("to Oban, now", {"▁to": 0, "▁Oban": 1, ",": 0, "▁now": 0}, ["Oban,"]),  # as transformers
        ("我在北京住", {"▁我": 0, "在": 0, "北": 1, "京": 2, "住": 0}, ["北京"]),
    ],
)
def test_entities_are_found_where_the_tokenizer_knows_no_words(text, tags, entities):
    encoding = make_tokenizer(tags).encode(text)
    scores = np.eye(3)[[tags[token] for token in encoding.tokens]]
    found = find_entities(scores, ["O", "B-LOC", "I-LOC"], encoding, text)
    assert [entity["text"] for entity in found] == entities


@pytest.mark.parametrize(
    ("positions", "own", "length"), [(512, 256, 256), (512, 512, 512), (8192, None, 512)]
)
def test_the_default_length_is_the_checkpoints_own(tmp_path, positions, own, length):
    config = {"architectures": ["BertModel"], "max_position_embeddings": positions}
    saved = {"config.json": config | {"hidden_size": 4096}, TRANSFORMER: {"max_seq_length": own}}
    describe(tmp_path, "embedding", POOLED | saved)
    (tmp_path / "model.safetensors").touch()
    entry = {"source": "local", "checkpoint": str(tmp_path), "chip": "iq-9075"}
    models = {"default": entry, "given": entry | {"context_length": length}}
    default, given = npu_assets.estimate(*models, config={"models": models}, workdir=tmp_path)
    assert default.io_buffers_mb == given.io_buffers_mb > 0


def test_built_in_texts_fill_a_longer_graph():
    for examples in list_built_in_texts("embedding", 512):
        words = max(len(example.texts[0].split()) for example in examples)
        assert words > 512 * 3 / 4  # a token is about three quarters of a word


def test_a_narrow_strip_is_refused_before_it_is_enlarged():
    with pytest.raises(ValueError, match="1 by 60000 pixels is too narrow"):
        preprocess(Image.new("RGB", (1, 60000)), {"shortest_edge": 224})
