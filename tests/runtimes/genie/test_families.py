"""Each family through the real Genie, against the float model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.models.reference import compute_float_logits
from npu_assets.models.rope import read_ropes, rope_tables
from npu_assets.qnn.graph_names import GraphName
from npu_assets.runtimes.genie.rope import from_genie, to_genie
from npu_assets.runtimes.genie.sliding_window import list_required_releases
from support.genie_rig import build_for_genie, scores
from support.llm_rig import divergence
from support.toys import write_toy

# Linear RoPE rides on Qwen2, and YaRN on SmolLM3. Mistral's window is shorter than the prompt's.
FAMILIES = {
    "gemma3": {},
    "mistral": {"sliding_window": 5},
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


def test_a_sliding_window_names_the_releases_whose_genie_keeps_slots_in_order(tmp_path):
    toy = write_toy(tmp_path, "mistral")

    def list_releases(compiler, context=96):
        sizes = {"context": context, "window": 2, "phases": {}}
        network = DecoderNetwork(build_id=f"v{compiler}.0.2601", **sizes)
        return list_required_releases(network, toy, "local")

    assert (list_releases("2.48"), list_releases("2.51")) == (["2.48", "2.51"], ["2.51"])
    assert list_releases("2.50", context=12) == []
    with pytest.raises(BuildError, match=r"QAIRT 2\.48 or 2\.51, and `qairt_version` is 2\.50"):
        list_releases("2.50")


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
