"""Each family through the real Genie, against the float model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.config.runtime import Runtime
from npu_assets.models.reference import compute_float_logits
from npu_assets.models.rope import read_ropes, rope_tables
from npu_assets.qnn.graph_names import GraphName
from npu_assets.runtimes.genie.genie_config import OBSTACLE, write_config
from npu_assets.runtimes.genie.rope import from_genie, to_genie
from support.genie_rig import CHIP, build_for_genie, scores
from support.llm_rig import divergence
from support.toys import write_toy

# Linear RoPE rides on Qwen2, and YaRN on SmolLM3. Within its window, Mistral is plain Llama.
FAMILIES = {
    "gemma3": {"sliding_window": 96},
    "granite": {},
    "phi4": {},
    "smollm3": {},
    "llama3": {},
    "phi3": {"original_max_position_embeddings": 64, "max_position_embeddings": 512},
    "qwen2": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen3": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_across_a_change_of_context_and_after_a_rewind(tmp_path, family):
    toy = write_toy(tmp_path / "toy", family, **FAMILIES[family])
    first, other = np.random.default_rng(0).integers(8, 384, (2, 48)).tolist()
    second = first[:36] + other[:16]
    turns = (first[:20], first[20:]), (second[:42], second[42:])
    got = scores(build_for_genie(toy, tmp_path), *turns)
    wanted = compute_float_logits(toy, [first, second], [range(19, 48), range(41, 52)], 96)
    for rows in (slice(0, 12), slice(12, None)):
        assert divergence(wanted[0][rows], got[0][rows]) < 0.02
    assert divergence(wanted[1], got[1]) < 0.02


def test_a_window_shorter_than_the_context_is_beyond_genie(tmp_path):
    with pytest.raises(BuildError, match="sliding window is shorter than the context"):
        build_for_genie(write_toy(tmp_path / "toy", "mistral"), tmp_path)
    made = {name: tmp_path / name for name in ("metadata", "layout", "tokenizer")}
    wish = {"chip": CHIP, "runtime": Runtime(), "required": False}
    write_config(**made, **wish, checkpoint=tmp_path / "toy", output=tmp_path / "without")
    assert "only one context is used" in (tmp_path / "without" / OBSTACLE).read_text()


@given(st.integers(1, 4096), st.integers(8, 131072), st.integers(1, 99), st.text("_0a", max_size=5))
def test_a_name_reads_back_whatever_the_compiler_adds(window, context, part, ending):
    name = GraphName(window, context, part, 99)
    assert GraphName.parse(f"{name}_{ending}") == name


@given(st.sampled_from([16, 64, 512]), st.none() | st.floats(1, 1.5), st.sampled_from([64, 4096]))
def test_long_rope_means_the_same_in_genies_words(context, attention_factor, longest):
    factors = {
        "short_factor": [1.0, 1.5],
        "long_factor": [2.0, 9.0],
        "attention_factor": attention_factor,
    }
    config = {"rope_scaling": {"type": "longrope", **factors}, "max_position_embeddings": longest}
    config["original_max_position_embeddings"] = 64
    theirs = from_genie(to_genie(read_ropes(config, 4)[""], context)).tables(context)
    np.testing.assert_allclose(theirs, rope_tables(config, 4, context), atol=1e-4)
