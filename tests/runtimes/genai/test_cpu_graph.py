"""The twin's graphs give the numbers of the NPU's graphs as they stand."""

from unittest.mock import patch

import numpy as np
import onnx
import pytest

from npu_assets.runtimes.genai import twin
from support.llm_rig import divergence, genai_logits, random_tokens, twin_of
from support.toys import write_toy


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "w8a16"},
        {"precision": "w4a16", "head_bits": 4},
        {"precision": "w4a16", "bits": 6},
    ],
)
def test_packed_weights_and_trimmed_attention_change_only_the_rounding(tmp_path, options):
    toy, plain = write_toy(tmp_path / "toy"), tmp_path / "plain"
    fast, graphs = twin_of(toy, tmp_path, **options), tmp_path / "graphs"
    tokenizer = tmp_path / "tokenizer"
    with patch.object(twin, "rewrite_for_cpu", lambda graph, *_: graph):
        twin.write_twin(graphs=graphs, checkpoint=toy, tokenizer=tokenizer, output=plain)
    for weights in graphs.glob("*.data"):
        (plain / weights.name).write_bytes(weights.read_bytes())
    [tokens] = random_tokens(1, 40, seed=3)
    wanted, got = genai_logits(plain, tokens), genai_logits(fast, tokens)
    assert divergence(wanted, got) < 2e-5
    assert np.median(np.abs(wanted - got)) < 1e-3 * np.abs(wanted).max()
    paths = list(fast.glob("*_of_*.onnx"))
    assert any("_1_of_" in path.name for path in paths)
    for path in paths:  # no token pays for unpacking the whole embedding
        nodes = onnx.load(path, load_external_data=False).graph.node
        readers = {node.op_type for node in nodes if "embedding_rows" in node.input}
        assert readers == ({"Gather"} if "_1_of_" in path.name else set())
