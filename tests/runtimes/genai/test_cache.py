"""The wrappers hand each graph every earlier key and value, each in its slot."""

from functools import partial

import numpy as np
import onnxruntime
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.base.onnx_graph import Builder
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.metadata import Graph, Tensor
from npu_assets.qnn.network import Stage
from npu_assets.runtimes.genai import cache


def stage_of(heads, size, window, context, layers):
    def tensors(end, slots):
        shapes = {"key": (heads, 1, size, slots), "value": (heads, 1, slots, size)}
        return [
            Tensor(name=f"past_{kind}_{layer}_{end}", dtype="uint8", shape=shape)
            for layer in range(layers)
            for kind, shape in shapes.items()
        ]

    graph = Graph(name="g", inputs=tensors("in", context - window), outputs=tensors("out", window))
    return Stage(name=f"window_{window}", binary="", graph=graph)


def run(builder, feed, folder):
    builder.save(folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    given = {x.name: feed.get(x.name, np.zeros(x.shape, np.uint8)) for x in session.get_inputs()}
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, given), strict=True))


def echo(builder, fed, stage, new):
    """A graph that gives `new`, and shows what it was handed."""
    for tensor in stage.graph.inputs:
        seen = builder.output(f"seen_{tensor.name}", "uint8", tensor.shape)
        builder.op("Reshape", fed[tensor.name], tensor.shape, out=seen)
    for name, values in new.items():
        builder.op("Identity", values, out=name)


@settings(max_examples=25)
@given(
    heads=st.integers(1, 3),
    size=st.sampled_from([2, 6, 96]),
    layers=st.integers(1, 3),
    window=st.integers(2, 9),
    phases=st.lists(st.booleans(), min_size=2, max_size=6),
)
def test_every_graph_sees_all_that_came_before(
    tmp_path_factory, heads, size, layers, window, phases
):
    context, folder = 6 * window + 1, tmp_path_factory.getbasetemp()
    stages = [stage_of(heads, size, length, context, layers) for length in (window, 1)]
    network = DecoderNetwork(
        context=context,
        window=window,
        build_id="",
        phases={"prompt": stages[:1], "token": stages[1:]},
    )
    draw = partial(np.random.default_rng(0).integers, 0, 256, dtype=np.uint8)
    buffers, history, length, copied = {}, {}, 0, 0
    for prompt in phases:
        stage, slots = stages[not prompt], Builder("slots")
        start, first = slots.constant([length]), slots.constant([copied])
        cache.add_slots(slots, network, start, (first, start))
        new = {tensor.name: draw(tensor.shape) for tensor in stage.graph.outputs}
        wrapper = cache.wrap_with_cache(network, stage, partial(echo, stage=stage, new=new))
        got = run(wrapper, buffers | run(slots, {}, folder), folder)
        buffers |= {name.replace("updated", "cache"): values for name, values in got.items()}
        for name, values in new.items():
            axis, past = 3 if "key" in name else 2, got[f"seen_{name.replace('out', 'in')}"]
            earlier = history.get(name, values.take([], axis))
            np.testing.assert_array_equal(past.take(range(length), axis), earlier)
            history[name] = np.concatenate([earlier, values], axis)
        length, copied = length + (window if prompt else 1), length if prompt else copied
