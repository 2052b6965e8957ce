"""What cannot be built is refused from small files, and samples are read as people save them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from npu_assets.base.errors import BuildError
from npu_assets.config.load import load_config
from npu_assets.encoders.examples import read_examples, resolve_labels
from npu_assets.encoders.weights import convert_adapter, convert_checkpoint
from npu_assets.flow.input_checks import check_inputs
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import make_plan
from support.projects import rules_in
from support.torch_files import save_torch_file
from support.toys import write_toy

BERT = {"architectures": ["BertModel"], "vocab_size": 9, "max_position_embeddings": 64}
VIT = {"architectures": ["ViTForImageClassification"], "patch_size": 16}


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        (BERT | {"auto_map": {"AutoModel": "own.Model"}}, {}, "code of its own.*source: onnx"),
        (BERT | {"architectures": ["BertForMaskedLM"]}, {}, "set `task: embedding`"),
        (BERT | {"architectures": ["BertForQuestionAnswering"]}, {}, "task of.*source: onnx"),
        ({"architecture": "beit", "num_classes": 2, "pretrained_cfg": {}}, {}, "timm's beit"),
        (BERT | {"conv_dim": [512]}, {}, "takes sound.*source: onnx"),
        (BERT, {"context_length": [32, 128]}, "at most 64 tokens"),
        (BERT, {"task": "image-features"}, "is not an image encoder"),
        (BERT, {"precision": "w4a16"}, "w4a16 is for language models"),
        (BERT, {"validation": {"max_kl": 1}}, "`validation.max_kl` does not apply.*embedding"),
        (VIT, {"context_length": 64}, "`context_length` does not apply"),
        (VIT, {}, "has no preprocessor_config.json"),
        (VIT, {"calibration": "model/vocab.txt"}, "Name a folder of pictures"),
        ({"model_type": "llama"}, {"precision": "w8a8"}, "w8a8` is not for language models"),
        ({"model_type": "llama"}, {"context_length": 64}, "at least twice prompt_window"),
    ],
)
def test_a_fault_is_named_before_any_export(tmp_path, monkeypatch, config, settings, words):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").touch()
    (folder / "model.safetensors").touch()
    entry = {"source": "local", "checkpoint": "model", "chip": "iq-9075", **settings}
    loaded = load_config(overrides={"models": {"m": entry}})
    with pytest.raises(BuildError, match=words):
        check_inputs(make_plan(loaded.variants["m"], Pinboard(loaded, recording=False)))


def test_an_id_needs_a_chip(project):
    assert "add --chip" in project.cli("build", "owner/model", succeeds=False)


def test_a_language_model_needs_no_config_either(project):
    write_toy(project / "toy")
    said = project.cli("build", "./toy", "--chip", "x-elite", "-n", "-p")
    assert "  toy:\n    source: local\n    checkpoint: toy\n    chip: x-elite" in said
    assert "quantize" in rules_in(said) and "export_encoder" not in rules_in(said)


def test_pytorchs_own_files_are_converted_without_pytorch(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    tensors = {"weight": np.arange(6, dtype=np.float32).reshape(2, 3)}
    for convert, stem, own in (
        (convert_checkpoint, "model", "pytorch_model.bin"),
        (convert_adapter, "adapter_model", "adapter_model.bin"),
    ):
        save_torch_file(tensors, folder / own)
        converted = convert(folder, tmp_path)
        assert {path.name for path in converted.iterdir()} == {"config.json", f"{stem}.safetensors"}
        np.testing.assert_equal(load_file(converted / f"{stem}.safetensors"), tensors)


def test_labels_go_by_name_or_number_and_a_wrong_one_is_placed(tmp_path):
    path, names = tmp_path / "rows.jsonl", ["NEGATIVE", "POSITIVE"]
    rows = [{"text": "a\u2028b", "label": "positive"}, {"sentence": "c", "label": 0}, "d"]
    rows.append({"text": "e", "label": -1})
    path.write_text("\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-16")
    examples = resolve_labels(read_examples(path, "text-classification"), names)
    assert [example.label for example in examples] == [1, 0, None, None]
    path.write_text('{"text": "a"}\n\n{"text": "b", "label": "positiv"}')
    with pytest.raises(BuildError, match=r"line 3 has the label 'positiv'.*'POSITIVE'"):
        resolve_labels(read_examples(path, "text-classification"), names)


def test_a_table_of_sentences_has_its_labels_last(tmp_path):
    (path := tmp_path / "dev.tsv").write_text("sentence\tlabel\nfine\t1\ndull\tbad\nplain\n")
    examples = resolve_labels(read_examples(path, "text-classification"), ["bad", "good"])
    assert [(*e.texts, e.label) for e in examples] == [("fine", 1), ("dull", 0), ("plain", None)]


def test_a_folder_names_its_class_by_any_synonym(tmp_path):
    for name in ("train/Tabby_cat/a.JPG", "train/other/b.png", "train/labels.cache", "c.npy"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    examples = read_examples(tmp_path, "image-classification")
    labelled = resolve_labels(examples, ["kite", "tabby, tabby cat"])
    assert [example.label for example in labelled] == [1, None]


def test_a_reranker_needs_pairs(tmp_path):
    (path := tmp_path / "pairs.txt").write_text("query\tpassage\nalone\n")
    with pytest.raises(BuildError, match="line 2 is one text"):
        read_examples(path, "reranking")
