import pytest

from npu_assets.config.checkpoint_tasks import Description, detect_task
from npu_assets.config.load import load_config
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.descriptions import describe_checkpoint


def saved_by(model_class, **config):
    return {"architectures": [model_class], **config}


@pytest.mark.parametrize(
    ("config", "task"),
    [
        (saved_by("LlamaForCausalLM", vocab_size=9), "text-generation"),
        (saved_by("GPT2LMHeadModel", vocab_size=9), "text-generation"),
        (saved_by("Gemma3ForConditionalGeneration", vision_config={}), "text-generation"),
        (saved_by("BertModel", vocab_size=9), "embedding"),
        (saved_by("BertForSequenceClassification", id2label={"0": "a"}), "reranking"),
        (saved_by("BertForSequenceClassification"), "text-classification"),
        (saved_by("BertForTokenClassification"), "token-classification"),
        (saved_by("ResNetForImageClassification"), "image-classification"),
        (saved_by("Dinov2Model", patch_size=14), "image-features"),
        (saved_by("DetrForObjectDetection", is_encoder_decoder=True), "object-detection"),
        ({"model_type": "whisper"}, "speech-recognition"),
        ({"model_type": "idefics3"}, "vision-language"),
    ],
)
def test_the_config_tells_the_task(config, task):
    assert detect_task(Description(config)) == task


def test_sentence_transformers_and_peft_overrule_a_pretraining_head():
    config = saved_by("MPNetForMaskedLM", vocab_size=9)
    assert detect_task(Description(config, has_modules=True)) == "embedding"
    assert (
        detect_task(Description(config, adapter={"task_type": "SEQ_CLS"})) == "text-classification"
    )


@pytest.mark.parametrize(
    ("base", "adapter", "task"),
    [
        ("BertForSequenceClassification", {"task_type": "TOKEN_CLS"}, "token-classification"),
        ("BertForTokenClassification", {"task_type": "SEQ_CLS"}, "text-classification"),
        (
            "ViTModel",
            {"task_type": None, "auto_mapping": {"base_model_class": "ViTForImageClassification"}},
            "image-classification",
        ),
        (
            "LlamaForCausalLM",
            {"auto_mapping": {"base_model_class": "LlamaModel"}},
            "text-generation",
        ),
    ],
)
def test_an_adapters_head_wins_over_that_of_its_base(base, adapter, task):
    assert detect_task(Description(saved_by(base, vocab_size=9), adapter=adapter)) == task


def test_a_repeat_reads_nothing_from_hugging_face(hugging_face, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hugging_face.content |= {"config.json": b'{"model_type": "bert"}', "modules.json": b"[]"}
    entry = {"source": "local", "checkpoint": "owner/open", "chip": "x-elite"}
    config = load_config(overrides={"models": {"m": entry | {"revision": hugging_face.commit}}})

    def describe(*, recording):
        return describe_checkpoint(config.variants["m"], Pinboard(config, recording=recording))

    assert describe(recording=False) == Description()
    expected = Description({"model_type": "bert"}, has_modules=True)
    assert describe(recording=True) == expected
    monkeypatch.setattr("npu_assets.fetch.huggingface.hub", None)
    assert describe(recording=True) == expected
