"""The reader of metadata JSON: its layouts, and that no input gets past it to crash later."""

import json

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.qnn.metadata import parse_metadata, read_metadata
from npu_assets.qnn.wrap import make_plain_wrapper
from support.hub_exports import Export, document, flattened, graph, tensor, tensors_of


def small():
    inputs = [tensor("x", "UFIXED_POINT_8", (1, 4), 0.5, -3), tensor("y", "INT_32", (1,))]
    return document([graph("g", inputs, [tensor("z", "SFIXED_POINT_16", (4,), 0.25)])])


def converter():
    encoding = {"scale_offset": {"scale": 0.5, "offset": -3}}
    tensors = {
        name: {"id": 9 - i, "type": role, "data_type": 0x408, "dims": [2], "quant_params": encoding}
        for i, (name, role) in enumerate({"out": 1, "b": 0, "weight": 4, "a": 0}.items())
    }
    return json.loads(json.dumps({"graph": {"tensors": tensors}}))


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_both_layouts_read_the_same():
    described = Export().documents()["part2.bin"]
    assert "info" not in json.dumps(flattened(described))
    metadata = parse_metadata(described, "default")
    assert parse_metadata(flattened(described), "flat") == metadata
    assert (metadata.soc_model, metadata.hexagon, len(metadata.graphs)) == (60, 73, 2)


def test_a_converters_tensors_come_in_the_order_of_their_ids():
    (read,) = parse_metadata(converter(), "net").graphs
    assert [(t.name, t.zero_point) for t in read.inputs + read.outputs] == [
        (name, 3) for name in ("a", "b", "out")
    ]


def test_a_soc_model_of_zero_is_unknown():
    described = small()
    described["info"]["socModel"] = 0
    assert parse_metadata(described, "x").soc_model is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"quantizeParams": {"axisScaleOffset": {}}}, "per-axis encodings are not supported"),
        ({"quantizeParams": {"scaleOffset": {"scale": 0, "offset": 0}}}, "has the scale 0"),
        ({"quantizeParams": {"scaleOffset": {"scale": 1, "offset": 5}}}, "uint8 cannot hold"),
        ({"dataType": "QNN_DATATYPE_UFIXED_POINT_4"}, "unsupported data type"),
        ({"dimensions": [1, 0]}, "shape.1"),
        ({"name": "y"}, "each with its own name"),
    ],
)
def test_an_unusable_tensor_is_named(change, words):
    described = small()
    tensors_of(described)[0].update(change)
    with pytest.raises(BuildError, match=f"^x.json is not usable.*{words}"):
        parse_metadata(described, "x.json")


scalars = st.sampled_from([None, True, -1, 0, 2**32, 10**400, 1e-60, "", "x", "\ud800", "x_dq"])
values = st.recursive(
    scalars | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("info"), inner),
    max_leaves=3,
)


@settings(max_examples=600)
@given(st.sampled_from([small, lambda: flattened(small()), converter]), st.data())
def test_any_change_gives_a_message_or_a_valid_wrapper(make, data):
    described = make()
    container, key = data.draw(st.sampled_from(list(places(described))))
    if data.draw(st.integers(0, 4)):
        container[key] = data.draw(values)
    else:
        del container[key]
    try:
        metadata = parse_metadata(described, "x.json")
        wrappers = [
            make_plain_wrapper(g, "x.bin", metadata.build_id, False) for g in metadata.graphs
        ]
    except BuildError as error:
        assert str(error).encode(errors="backslashreplace")
        return
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    for wrapper in wrappers:
        onnx.checker.check_model(onnx.helper.make_model(wrapper.graph, opset_imports=opsets), True)


@given(st.data())
def test_a_cut_or_spoilt_file_gives_a_message(tmp_path_factory, data):
    text = json.dumps(small()).encode()
    path = tmp_path_factory.getbasetemp() / "spoilt.json"
    path.write_bytes(text[: data.draw(st.integers(0, len(text) - 9))] + data.draw(st.binary()))
    with pytest.raises(BuildError, match=r"spoilt\.json"):
        read_metadata(path)
