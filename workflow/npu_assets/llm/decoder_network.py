"""A language model's network: a chain of graphs for prompt windows, and one for single tokens."""

from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.qnn.network import Network, Stage
from npu_assets.qnn.ports import POSITIONAL_ROLES, Port, Role, StateId, name_port
from npu_assets.qnn.tensor_names import SLIDING, name_state

GIVE_ALL_BINARIES = "Give all the binaries of one export, and no others."


class DecoderNetwork(Network):
    """This is a decoder for one context length, with the ports and sizes of its token graphs."""

    name: str = "decoder"
    context: int
    window: int
    """A prompt graph takes this many tokens at once."""

    @property
    def prompt(self) -> tuple[Stage, ...]:
        """The stages that a prompt window goes through."""
        return self.phases["prompt"]

    @property
    def token(self) -> tuple[Stage, ...]:
        """The stages that a single token goes through."""
        return self.phases["token"]

    def find_port(self, role: Role, prefix: str = "") -> Port | None:
        """Return the first port that has this role and prefix, if there is one."""
        ports = (port for stage in self.token for port in stage.ports)
        return next((port for port in ports if (port.role, port.prefix) == (role, prefix)), None)

    def get_port(self, role: Role, prefix: str = "") -> Port:
        """Return the first port that has this role and prefix, or refuse the binaries."""
        if port := self.find_port(role, prefix):
            return port
        raise BuildError(f"No graph has the tensor {name_port(role, prefix)}. {GIVE_ALL_BINARIES}")

    def get_state_input(self, state: StateId) -> Port:
        """Return the port through which a state is read, or refuse the binaries."""
        for stage in self.token:
            for port in stage.inputs:
                if port.state == state:
                    return port
        raise BuildError(f"No graph has the tensor {name_state(*state)[0]}. {GIVE_ALL_BINARIES}")

    @property
    def positional(self) -> list[Port]:
        """The masks and RoPE tables that some graph takes, with the sliding-window ones last."""
        found = (self.find_port(role, p) for p in ("", SLIDING) for role in POSITIONAL_ROLES)
        return [port for port in found if port]

    @property
    def embedding_ports(self) -> list[Port]:
        """A vision-language decoder's first input, and then DeepStack's. Others have none."""
        return [
            port for stage in self.token for port in stage.find_inputs("embeddings", "deepstack")
        ]

    @property
    def layers(self) -> int:
        """The number of layers."""
        return sum(len(stage.layers) for stage in self.token)

    @property
    def cache_layers(self) -> list[int]:
        """The layers that have a KV cache."""
        return [layer for stage in self.token for layer in stage.cache_layers]

    @property
    def running_state(self) -> list[Port]:
        """The inputs of convolution and recurrent state, which only a hybrid has."""
        inputs = (port for stage in self.token for port in stage.inputs)
        return [port for port in inputs if port.state and not port.state.is_cache]

    @property
    def max_tokens(self) -> int:
        """The number of tokens that a conversation can hold in every runtime.

        In the context's last window GenAI replays tokens, which running state would count twice.
        """
        return self.context - self.window if self.running_state else self.context

    @property
    def value_cache_shape(self) -> tuple[int, ...]:
        """The shape of the first cached values: [KV heads, 1, slots, head size]."""
        return self.get_state_input(StateId("value", min(self.cache_layers, default=0))).shape

    @property
    def kv_heads(self) -> int:
        """The number of key and value heads."""
        return self.value_cache_shape[0]

    @property
    def head_size(self) -> int:
        """The number of channels in a head."""
        return self.value_cache_shape[-1]

    @property
    def vocab_size(self) -> int:
        """The number of logits."""
        return self.get_port("logits").shape[-1]

    @property
    def hidden_size(self) -> int | None:
        """The residual stream's width, or `None` for a model in one part, which never shows it."""
        hidden = self.token[0].find_outputs("hidden")
        return hidden[0].shape[-1] if hidden else None


def read_network(path: Path) -> DecoderNetwork:
    """Read what the layout step wrote."""
    return DecoderNetwork.model_validate_json(path.read_bytes())
