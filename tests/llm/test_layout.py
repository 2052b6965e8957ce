"""The pipeline plan, from made-up exports of any shape and from a real one."""

from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json, write_json
from npu_assets.bundle.manifest import Target
from npu_assets.config.chips import find_chip
from npu_assets.llm.consistency import arrange_and_check, get_real_range
from npu_assets.qnn.readback import find_chip_faults
from npu_assets.runtimes.genai import stages
from npu_assets.runtimes.genai.genai_config import make_genai_config
from npu_assets.runtimes.genai.wrappers import write_wrappers
from npu_assets.text.token_ids import TokenIds
from support.hub_exports import Export, parsed, tensors_of

IDS = TokenIds(bos=0, eos=[1], pad=7)
QWEN = {
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "hidden_size": 3584,
    "vocab_size": 152064,
    "rope_theta": 1e6,
}
ends = st.lists(st.just(0), max_size=1)
exports = st.builds(
    Export,
    layers=st.builds(
        lambda *runs: tuple(n for run in runs for n in run),
        ends,
        st.lists(st.integers(1, 3), min_size=1, max_size=4),
        ends,
    ),
    contexts=st.lists(st.sampled_from([32, 64, 512]), min_size=1, max_size=3, unique=True),
    window=st.sampled_from([2, 8, 16]),
    heads=st.integers(1, 3),
    head_size=st.sampled_from([8, 16]),
    graph_name=st.sampled_from(
        [Export.graph_name, "ar{window}_cl{context}_{part}_of_{parts}", "graph_{context}x{window}"]
    ),
)


def plan(export, documents, context=None):
    return arrange_and_check(parsed(documents), export.config, context)


@settings(max_examples=50)
@given(exports, st.randoms(use_true_random=False))
def test_neither_names_nor_order_decide_the_pipeline(export, random):
    documents = list(export.documents().values())
    names = [f"{letter}.bin" for letter in random.sample("abcdefgh", len(documents))]
    for described in documents:
        random.shuffle(described["info"]["graphs"])
    context = random.choice([None, *export.contexts])
    layout = plan(export, dict(zip(names, documents, strict=True)), context)
    assert (layout.context, layout.window) == (context or max(export.contexts), export.window)
    for phase, window in ((layout.prompt, export.window), (layout.token, 1)):
        assert [stage.binary for stage in phase] == names
        assert [len(stage.layers) for stage in phase] == list(export.layers)
        assert {stage.graph.inputs[0].shape[1] for stage in phase} == {window}


@settings(max_examples=50)
@given(exports, st.data())
def test_any_missing_or_doubled_part_is_refused(export, data):
    documents = export.documents()
    name = data.draw(st.sampled_from(sorted(documents)))
    with pytest.raises(BuildError, match=f"copy.bin and {name} hold the same part"):
        plan(export, {**documents, "copy.bin": documents[name]})
    del documents[name]
    with pytest.raises(BuildError, match="part is missing"):
        plan(export, documents)


@settings(max_examples=150)
@given(st.data())
def test_any_changed_tensor_is_refused(data):
    export = Export(layers=data.draw(st.sampled_from([(0, 2, 1), (1, 1, 0), (2,)])))
    documents = export.documents()
    tensor = data.draw(st.sampled_from([t for d in documents.values() for t in tensors_of(d)]))
    encoding = tensor["quantizeParams"].get("scaleOffset")
    changes = ["extent", "rank", "type", "name", *(encoding or ())]
    match data.draw(st.sampled_from(changes)):
        case "extent":
            tensor["dimensions"][data.draw(st.integers(0, len(tensor["dimensions"]) - 1))] += 1
        case "rank":
            del tensor["dimensions"][data.draw(st.integers(0, len(tensor["dimensions"]) - 1)) :]
        case "type":
            tensor["dataType"] = "QNN_DATATYPE_FLOAT_16"
        case "name":
            tensor["name"] += "_2"
        case key:
            encoding[key] += 1
    with pytest.raises(BuildError):
        plan(export, documents)


@pytest.mark.parametrize("name", ["attention_mask", "position_ids_sin", "past_key_0_in"])
def test_a_graph_that_lacks_an_input_is_refused(name):
    documents = Export().documents()
    prompt = documents["part2.bin"]["info"]["graphs"][0]["info"]
    prompt["graphInputs"] = [t for t in prompt["graphInputs"] if t["info"]["name"] != name]
    with pytest.raises(BuildError, match=name):
        plan(Export(), documents)


def test_a_context_that_is_not_there_lists_those_that_are():
    export = Export(contexts=(64, 32))
    with pytest.raises(BuildError, match=r"no context length 48.*one of 32, 64"):
        plan(export, export.documents(), 48)


def test_float_activations_are_refused():
    documents = Export().documents()
    for tensor in (t for described in documents.values() for t in tensors_of(described)):
        tensor["dataType"] = tensor["dataType"].replace("UFIXED_POINT_16", "FLOAT_16")
    with pytest.raises(BuildError, match="export with integer activations"):
        plan(Export(), documents)


@pytest.mark.parametrize("floor", [-50, -100])
def test_the_mask_floor_comes_from_the_encoding(floor):
    export = Export(mask_floor=floor)
    mask = plan(export, export.documents()).get_port("mask")
    assert get_real_range(mask)[0] == pytest.approx(floor)
    with pytest.raises(BuildError, match="hides no position"):
        plan(export, Export(mask_floor=-1).documents())


def test_long_rope_must_fit_the_encoding_and_reaches_the_bundle():
    scaling = {"type": "longrope", "short_factor": [2] * 8, "long_factor": [9] * 8}
    lengths = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    config = {**Export().config, **lengths, "rope_scaling": scaling}
    with pytest.raises(BuildError, match=r"position_ids_cos reach 1.190, not at most 1.000"):
        arrange_and_check(parsed(Export().documents()), config)
    layout = arrange_and_check(parsed(Export(rope_peak=1.2).documents()), config)
    constants = stages.make_position_processor(layout, config).graph.initializer
    cos, sin = (onnx.numpy_helper.to_array(c) for c in constants if c.dims == [64, 8])
    assert (cos[6, 0], sin[6, 0]) == pytest.approx(1.19024 * np.array([np.cos(3), np.sin(3)]), 1e-4)


@pytest.fixture
def real(samples):
    """Qwen2.5 7B for X2 Elite, under names that sort against the order of the parts."""
    folder = samples / "context-json/qwen2.5-7b-qairt-2.45"
    return {
        f"{name}.bin": read_json(folder / f"part{i}.json") for i, name in enumerate("fedcba", 1)
    }


def test_a_real_export_gives_twelve_wrappers_and_a_whole_pipeline(real, tmp_path):
    layout = arrange_and_check(parsed(real), QWEN)
    assert (layout.context, layout.window, layout.layers, layout.head_size) == (4096, 128, 28, 128)
    assert [stage.binary for stage in layout.stages] == 2 * list(real)
    write_json(tmp_path / "layout.json", layout.model_dump())
    write_wrappers(layout=tmp_path / "layout.json", output=(folder := tmp_path / "bundle"))
    assert len(list(folder.iterdir())) == 12
    stages.make_position_processor(layout, QWEN).save(folder / stages.POSITIONS_FILE)
    stages.make_quantizer(layout).save(folder / stages.QUANTIZER_FILE)
    stages.make_dequantizer(layout).save(folder / stages.DEQUANTIZER_FILE)
    pipeline = make_genai_config(layout, IDS, folder, {})["model"]["decoder"]["pipeline"][
        0
    ].values()
    for stage in pipeline:
        onnx.checker.check_model(folder / stage["filename"], full_check=True)
    for phase in ("run_on_prompt", "run_on_token_gen"):
        known = {"token_ids", *(f"cache_{i}_{side}" for side in "ab" for i in range(57))}
        for stage in (stage for stage in pipeline if stage.get(phase, True)):
            assert set(stage["inputs"]) <= known
            known |= set(stage["outputs"])
        assert {"logits_dequantized", *(f"updated_{i}_b" for i in range(28))} <= known


def test_each_fault_in_a_real_export_is_named(real):
    with pytest.raises(BuildError, match=r"part is missing.*which d.bin gives"):
        arrange_and_check(parsed({name: d for name, d in real.items() if name != "c.bin"}), QWEN)
    with pytest.raises(
        BuildError, match=r"checkpoint does not match.*hidden_size is 896, not 3584"
    ):
        arrange_and_check(parsed(real), QWEN | {"hidden_size": 896})
    assert find_chip_faults(parsed(real), Target.of(find_chip("x2-elite"))) == []
    (fault, *_) = find_chip_faults(parsed(real), Target.of(find_chip("x-elite")))
    assert fault.startswith(
        "f.bin was compiled for x2-elite (SoC 88, Hexagon v81), not for x-elite"
    )
    changed = next(t for t in tensors_of(real["d.bin"]) if t["name"].endswith("key_8_out"))
    changed["quantizeParams"]["scaleOffset"]["scale"] = 0.125
    with pytest.raises(
        BuildError, match=r"past_key_8_out of \w+ in d.bin is uint8 with scale 0.125"
    ):
        arrange_and_check(parsed(real), QWEN)
    real["b.bin"]["info"]["buildId"] = "v2.42.0.1"
    with pytest.raises(BuildError, match=r"Different SDK builds.*b.bin by v2.42.0.1"):
        arrange_and_check(parsed(real), QWEN)


@settings(max_examples=100)
@given(
    st.sampled_from([*Export().config, "rope_theta", "rope_scaling"]),
    st.none() | st.integers(-1, 64) | st.floats() | st.text(max_size=2) | st.just([1]),
)
def test_any_config_value_gives_a_plan_or_a_message(key, value):
    with suppress(BuildError):
        assert (
            arrange_and_check(parsed(Export().documents()), Export().config | {key: value}).layers
            == 3
        )
