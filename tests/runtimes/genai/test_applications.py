"""A twin and a bundle under ONNX Runtime GenAI alone, driven as other people's programs do."""

import json
import shutil
import sys

import numpy as np
import onnx
import onnxruntime_genai as og
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from npu_assets.base.onnx_graph import Builder
from npu_assets.config.chips import find_chip
from npu_assets.llm.divergence import kl_divergence
from npu_assets.models.reference import compute_float_logits
from npu_assets.qnn.compiler import compile_graphs
from npu_assets.runtimes.genai.loading import load_model
from support.projects import TOY

CONTEXT, VOCABULARY, EOS = TOY["context_length"], 384, 1


@pytest.fixture(scope="module")
def twin(built):
    return og.Model(str(built / "twins/toy"))


@pytest.fixture(scope="module")
def scorer(built):
    return load_model(built / "twins/toy")


def generator(model, **options):
    params = og.GeneratorParams(model)
    params.set_search_options(**options)
    return og.Generator(model, params)


def choose(running, token):
    """Have the model pick `token`, after it has computed the logits that it would pick from."""
    running.get_logits()
    running.set_logits(1e6 * np.eye(VOCABULARY, dtype=np.float32)[token][None, None])
    running.generate_next_token()


token = st.integers(0, VOCABULARY - 1)
appending = st.tuples(
    st.just("append"), st.lists(token | st.integers(0, 7), min_size=1, max_size=30)
)
replying = st.tuples(st.just("reply"), st.lists(token, min_size=1, max_size=12))


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, CONTEXT) | st.just(CONTEXT), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 2), appending | replying), min_size=1, max_size=14),
)
@example([CONTEXT], [(0, ("append", list(range(CONTEXT))))])
@example([CONTEXT], [(0, ("append", list(range(CONTEXT - 1)))), (0, ("reply", [9]))])
@example(
    [CONTEXT],
    [(0, ("append", [9] * 50)), *[(0, ("reply", [20, 30, EOS])), (0, ("append", [3, 0, 7]))] * 3],
)
def test_any_use_of_several_generators_follows_the_float_model(twin, scorer, built, limits, steps):
    running = [generator(twin, max_length=limit) for limit in limits]
    said, rows = [[] for _ in limits], [{} for _ in limits]

    def note(which):
        assert list(running[which].get_sequence(0)) == said[which]
        assert running[which].token_count() == len(said[which])
        rows[which][len(said[which]) - 1] = running[which].get_logits().ravel().copy()

    has_ended = set()
    for number, (action, tokens) in steps:
        which = number % len(limits)
        if action == "append" and len(said[which]) + len(tokens) > limits[which]:
            with pytest.raises(RuntimeError, match="exceeds max length"):
                running[which].append_tokens(tokens)
        elif action == "append":
            running[which].append_tokens(tokens)
            said[which] += tokens
            has_ended.discard(which)
            note(which)
        for chosen in tokens if action == "reply" and said[which] else ():
            if which in has_ended or len(said[which]) == limits[which]:
                break
            choose(running[which], chosen)
            said[which] += [] if chosen == EOS else [chosen]
            assert running[which].is_done() == (chosen == EOS or len(said[which]) == limits[which])
            has_ended.add(which) if chosen == EOS else note(which)
    for tokens, got in zip(said, rows, strict=True):
        if tokens:
            # Rounding makes a few rows of random text stray, but alike however they are fed.
            (wanted,) = compute_float_logits(built / "toy", [tokens], [range(len(tokens))], CONTEXT)
            at_once = scorer.start().score(tokens)
            assert kl_divergence(wanted, at_once).mean() < 0.05
            assert kl_divergence(at_once[list(got)], np.stack(list(got.values()))).max() < 0.002


def test_every_max_length_gives_every_token_that_fits(twin):
    for limit in range(1, CONTEXT + 1):
        for length in {1, (limit + 1) // 2, max(1, limit - 2)}:
            running = generator(twin, max_length=limit, min_length=limit)
            running.append_tokens([9] * length)
            while running.token_count() < limit:
                assert not running.is_done()
                running.generate_next_token()
            assert len(running.get_sequence(0)) == limit
    with pytest.raises(RuntimeError, match="greater than model context_length"):
        generator(twin, max_length=CONTEXT + 1)


def test_the_device_gets_no_work_that_can_be_spared(built):
    bundle = built / "assets/toy"
    model = json.loads((bundle / "genai_config.json").read_text())["model"]
    assert (model["context_length"], model["decoder"]["num_hidden_layers"]) == (CONTEXT, 2)
    stages = model["decoder"]["pipeline"][0]
    assert [name for name in stages if stages[name].get("is_lm_head")] == [
        "prompt_3_of_3",
        "dequantizer",
    ]
    graph = onnx.load(bundle / "token_2_of_3_qnn_ctx.onnx").graph
    assert graph.node[0].op_type == "EPContext"
    assert set(graph.node[0].input) <= {value.name for value in graph.input}


LOAD_THRICE = """
import npu_assets, onnxruntime_genai as og, onnxruntime_qnn
og.register_execution_provider_library("QNNExecutionProvider", onnxruntime_qnn.get_library_path())
for _ in range(3):
    model = og.Model("assets/m")
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens([9, 10, 11])
    print("best", generator.get_logits().argmax())
    del generator, model
"""


def test_binaries_with_graphs_for_other_contexts_load_any_number_of_times(built, project):
    """The emulator loads no linked binary, so a CPU operator cuts one model into two graphs."""
    own = shutil.copytree(next(built.folder.glob("build/write_graphs/[!.]*")), project / "own")
    head, encoding = onnx.load(own / "token_3_of_3.onnx"), (np.float32(1 / 65536), np.uint16(0))
    other = Builder("other")
    real = other.op("DequantizeLinear", other.op("BitwiseNot", "logits"), *encoding)
    result = other.output("spare", "uint16", (1, 1, VOCABULARY))
    other.op("QuantizeLinear", other.op("Sigmoid", real), *encoding, out=result)
    head.graph.MergeFrom(onnx.compose.add_prefix_graph(other.graph, "other", rename_inputs=False))
    next(n for n in head.graph.node if n.op_type == "BitwiseNot").input[0] = "logits"
    onnx.save(head, project / "head.onnx")
    binary = shutil.copytree(built / "assets/plain", project / "given") / "token_3_of_3.bin"
    compile_graphs([project / "head.onnx"], find_chip("x-elite"), binary, None, project / "cut")
    entry = {"source": "binaries", "path": "given", "checkpoint": str(built / "toy")}
    project.configure({"m": {**entry, "chip": "x-elite", "validation": {"emulator": False}}})
    project.build("assets/m")
    ran = project.run([sys.executable, "-c", LOAD_THRICE])
    assert ran.returncode == 0 and ran.stdout.count("best") == 3, ran.stdout

    config = json.loads((project / "assets/m/genai_config.json").read_text())
    del config["model"]["decoder"]["pipeline"][0]["unused_1"]
    (project / "assets/m/genai_config.json").write_text(json.dumps(config))
    assert "Duplicate graph names" in project.run([sys.executable, "-c", LOAD_THRICE]).stdout
