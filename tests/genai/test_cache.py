"""The wrappers put each new key and value in its slot, and touch no other byte."""

from functools import partial

import numpy as np
import onnxruntime
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import helper

from npu_assets.base.onnx_graph import IR_VERSION, OPSET, Builder
from npu_assets.genai import cache
from npu_assets.llm.layout import Layout, Stage
from npu_assets.qnn.metadata import Graph, Tensor


def stage_of(heads, size, window, context):
    def tensors(end, slots):
        shapes = {"key": (heads, 1, size, slots), "value": (heads, 1, slots, size)}
        return [Tensor(name=f"past_{k}_0_{end}", dtype="uint8", shape=s) for k, s in shapes.items()]

    graph = Graph(name="g", inputs=tensors("in", context - window), outputs=tensors("out", window))
    return Stage(name=f"window_{window}", binary="", graph=graph)


def run(builder, feed):
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(builder.graph, ir_version=IR_VERSION, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results = session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})
    return dict(zip((x.name for x in session.get_outputs()), results, strict=True))


def emit(builder, new):
    for name, values in new.items():
        builder.op("Identity", values, out=name)


@settings(max_examples=40)
@given(
    heads=st.integers(1, 3),
    size=st.sampled_from([2, 6, 16, 96]),
    window=st.integers(2, 40),
    spare=st.integers(0, 70),
    place=st.floats(0, 1),
    prompt=st.booleans(),
)
@example(heads=2, size=96, window=4, spare=0, place=1, prompt=True)  # channels share a row
@example(heads=1, size=2, window=40, spare=1, place=1, prompt=True)  # the buffer's very end
def test_new_entries_land_in_their_slots(heads, size, window, spare, place, prompt):
    context, count = 2 * window + spare, window if prompt else 1
    stages = [stage_of(heads, size, length, context) for length in (window, 1)]
    layout = Layout(
        context=context, window=window, build_id="", prompt=stages[:1], token=stages[1:]
    )
    stage, start = stages[not prompt], round(place * (layout.capacity - count))
    draw = partial(np.random.default_rng(0).integers, 0, 256, dtype=np.uint8)
    old = {name % 0: draw(cache.buffer_shape(layout)) for name in cache.PAST.values()}
    new = {tensor.name: draw(tensor.shape) for tensor in stage.graph.outputs}

    indices = Builder("indices")
    positions = indices.input("positions", "int64", ("window",))
    cache.add_slots(indices, layout, indices.constant(start), positions)
    feed = run(indices, {positions: np.arange(start, start + count)}) | old
    got = run(cache.with_cache(layout, stage, partial(emit, new=new)), feed)

    keys, values = old["cache_key_0"].reshape(heads, 1, size, -1), old["cache_value_0"][0, :, None]
    keys[..., start : start + count] = new["past_key_0_out"]
    values[:, :, start : start + count] = new["past_value_0_out"]
    np.testing.assert_array_equal(got["updated_key_0"].ravel(), keys.ravel())
    np.testing.assert_array_equal(got["updated_value_0"].ravel(), values.ravel())
