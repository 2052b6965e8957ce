"""A tensor's role is read from its name once."""

import pytest

from npu_assets.bundle.manifest import read_manifest
from npu_assets.qnn.metadata import Tensor, read_metadata
from npu_assets.qnn.ports import assign_role


@pytest.mark.parametrize(
    ("name", "role", "prefix", "state"),
    [
        ("input_ids", "token_ids", "", None),
        ("logits", "logits", "", None),
        ("attention_mask", "mask", "", None),
        ("swa_attention_mask", "mask", "swa_", None),
        ("position_ids_cos", "rope_cos", "", None),
        ("swa_position_ids_sin", "rope_sin", "swa_", None),
        ("past_key_12_in", "state", "", ("key", 12)),
        ("past_value_0_out", "state", "", ("value", 0)),
        ("conv_state_12_in", "state", "", ("conv", 12)),
        ("recurrent_state_3_out", "state", "", ("recurrent", 3)),
        ("swa_logits", "hidden", "", None),
        ("_model_layers_5_Add_1_output_0", "hidden", "", None),
    ],
)
def test_a_name_gives_a_role(name, role, prefix, state):
    port = assign_role(Tensor(name=name, dtype="uint16", shape=(1, 2), scale=0.5, zero_point=3))
    assert (port.role, port.prefix, port.state) == (role, prefix, state)
    assert (port.name, port.shape, port.scale, port.zero_point) == (name, (1, 2), 0.5, 3)


def test_a_manifest_lists_the_decoder_with_its_graphs_and_state(built):
    bundle = built / "assets/toy"
    [network] = read_manifest(bundle).networks
    assert (network.name, list(network.phases)) == ("decoder", ["prompt", "token"])
    for phase, chain in network.phases.items():
        assert [record.binary for record in chain] == [f"part{n}_of_3.bin" for n in (1, 2, 3)]
        for record in chain:
            held = read_metadata((bundle / record.binary).with_suffix(".json")).graphs
            assert record.graph in {graph.name for graph in held if graph.name.startswith(phase)}
    states = [(state.layer, state.kind) for state in network.state]
    assert states == [(0, "key"), (0, "value"), (1, "key"), (1, "value")]
