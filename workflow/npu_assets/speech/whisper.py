"""Whisper's shape and weights, as `transformers` reads them from a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import (
    Activation,
    Attention,
    Linear,
    Mlp,
    Norm,
    TensorReader,
    read_activation,
    read_size,
)
from npu_runner.log_mel import FRAMES

ENCODER_ROWS = FRAMES // 2

_EMBEDDING, _HEAD = "model.decoder.embed_tokens", "proj_out"
_EPSILON = 1e-5
_SIZES = {
    "width": "d_model",
    "mels": "num_mel_bins",
    "vocab_size": "vocab_size",
    "positions": "max_target_positions",
    "encoder_layers": "encoder_layers",
    "encoder_heads": "encoder_attention_heads",
    "encoder_inner": "encoder_ffn_dim",
    "decoder_layers": "decoder_layers",
    "decoder_heads": "decoder_attention_heads",
    "decoder_inner": "decoder_ffn_dim",
}


@dataclass(frozen=True)
class WhisperShape:
    """These are the sizes that a Whisper's config.json gives."""

    width: int
    mels: int
    vocab_size: int
    positions: int
    encoder_layers: int
    encoder_heads: int
    encoder_inner: int
    decoder_layers: int
    decoder_heads: int
    decoder_inner: int
    activation: Activation

    @property
    def head_size(self) -> int:
        """The number of channels in a head of the decoder."""
        return self.width // self.decoder_heads

    @property
    def slots(self) -> int:
        """The number of earlier tokens that the decoder's KV cache holds."""
        return self.positions - 1

    @property
    def encoder_layer_weights(self) -> int:
        """The number of weights in one layer of the encoder."""
        return self.width * (4 * self.width + 2 * self.encoder_inner)

    @property
    def decoder_layer_weights(self) -> int:
        """The number of weights that one layer of the decoder reads for each token."""
        return self.width * (6 * self.width + 2 * self.decoder_inner)


def read_shape(checkpoint: Path) -> WhisperShape:
    """Describe a checkpoint from its config.json alone, or refuse it."""
    path = checkpoint / "config.json"
    config = {"activation_function": "gelu", **files.read_json(path)}
    classes = config.get("architectures") or ["WhisperForConditionalGeneration"]
    if config.get("model_type") != "whisper" or classes != ["WhisperForConditionalGeneration"]:
        raise BuildError(
            f"{path}: {classes} (model_type '{config.get('model_type')}') is not supported for"
            " speech. Use a WhisperForConditionalGeneration, or export it and use `source: onnx`."
        )
    if config.get("quantization_config"):
        raise BuildError(
            f"{path}: a quantised checkpoint is not supported. Use the float checkpoint that it was"
            " made from: the build quantises for itself."
        )
    if config.get("max_source_positions", ENCODER_ROWS) != ENCODER_ROWS:
        raise BuildError(
            f"{path}: max_source_positions must be {ENCODER_ROWS}, since ONNX Runtime GenAI takes"
            " 30 seconds at a time. Use a checkpoint with Whisper's own window."
        )
    sizes = {field: read_size(config, key, path) for field, key in _SIZES.items()}
    if sizes["width"] % sizes["encoder_heads"] or sizes["width"] % sizes["decoder_heads"]:
        raise BuildError(f"{path}: the numbers of attention heads must divide d_model.")
    return WhisperShape(**sizes, activation=read_activation(config, "activation_function", path))


class WhisperWeights:
    """This reads a Whisper a block at a time."""

    def __init__(self, checkpoint: Path) -> None:
        self.shape = read_shape(checkpoint)
        self._tensors = TensorReader(checkpoint, {f"{_HEAD}.weight": f"{_EMBEDDING}.weight"})
        self._tensors.check_adapter()

    def read_convolutions(self) -> list[Linear]:
        """Return the encoder's two convolutions, as layers that take three rows side by side."""
        layers, width = [], self.shape.width
        for module, channels in (("conv1", self.shape.mels), ("conv2", width)):
            read = self._tensors.read_linear(f"model.encoder.{module}", width, channels, 3)
            by_tap = read.weight.reshape(width, channels, 3).swapaxes(1, 2)
            layers.append(Linear(by_tap.reshape(width, -1), read.bias))
        return layers

    def read_positions(self, side: str) -> Floats:
        """Return the position table of the "encoder" or the "decoder"."""
        rows = ENCODER_ROWS if side == "encoder" else self.shape.positions
        return self._tensors.read(f"model.{side}.embed_positions.weight", rows, self.shape.width)

    def read_embedding(self) -> Floats:
        """Return a row for each token."""
        return self._tensors.read(f"{_EMBEDDING}.weight", self.shape.vocab_size, self.shape.width)

    def read_head(self) -> Linear:
        """Return the layer that gives the logits."""
        shape = self.shape
        return self._tensors.read_linear(_HEAD, shape.vocab_size, shape.width, biased=False)

    def read_final_norm(self, side: str) -> Norm:
        """Return the norm that ends the "encoder" or the "decoder"."""
        return self._read_norm(f"model.{side}.layer_norm")

    def read_encoder_layer(self, index: int) -> tuple[Attention, Mlp]:
        """Return the blocks of one layer of the encoder."""
        layer, shape = f"model.encoder.layers.{index}", self.shape
        attention = self._read_attention(f"{layer}.self_attn", shape.encoder_heads)
        return attention, self._read_mlp(layer, shape.encoder_inner)

    def read_cross_attention(self, index: int) -> Attention:
        """Return the block in which one layer of the decoder attends to the encoder's output."""
        module = f"model.decoder.layers.{index}.encoder_attn"
        return self._read_attention(module, self.shape.decoder_heads)

    def read_decoder_layer(self, index: int) -> tuple[Attention, Attention, Mlp]:
        """Return the self-attention, cross-attention and MLP of one layer of the decoder."""
        layer, shape = f"model.decoder.layers.{index}", self.shape
        own = self._read_attention(f"{layer}.self_attn", shape.decoder_heads)
        return own, self.read_cross_attention(index), self._read_mlp(layer, shape.decoder_inner)

    def _read_norm(self, module: str) -> Norm:
        return self._tensors.read_layer_norm(module, self.shape.width, _EPSILON)

    def _read_attention(self, module: str, heads: int) -> Attention:
        width = self.shape.width
        query, key, value, output = (
            self._tensors.read_linear(f"{module}.{name}_proj", width, width, biased=name != "k")
            for name in ("q", "k", "v", "out")
        )
        return Attention(self._read_norm(f"{module}_layer_norm"), query, key, value, output, heads)

    def _read_mlp(self, layer: str, inner: int) -> Mlp:
        up = self._tensors.read_linear(f"{layer}.fc1", inner, self.shape.width)
        down = self._tensors.read_linear(f"{layer}.fc2", self.shape.width, inner)
        return Mlp(self._read_norm(f"{layer}.final_layer_norm"), up, down, self.shape.activation)
