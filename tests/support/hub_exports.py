"""Made-up metadata of an AI Hub export, in qnn-context-binary-utility's JSON."""

from dataclasses import dataclass

from npu_assets.qnn.metadata import parse_metadata

BUILD = "v2.50.0.260101000000"


def tensor(name, kind, shape, scale=None, offset=0):
    defined = "DEFINED" if scale else "UNDEFINED"
    params = {
        "definition": f"QNN_DEFINITION_{defined}",
        "quantizationEncoding": f"QNN_QUANTIZATION_ENCODING_{'SCALE_OFFSET' if scale else defined}",
    }
    if scale:
        params["scaleOffset"] = {"scale": scale, "offset": offset}
    info = {"name": name, "dataType": f"QNN_DATATYPE_{kind}", "dimensions": list(shape)}
    return {"version": "QNN_TENSOR_VERSION_2", "info": {**info, "quantizeParams": params}}


def graph(name, inputs, outputs):
    for number, item in enumerate([*inputs, *outputs], 1):
        item["info"]["id"] = 3 * number
    return {"info": {"graphName": name, "graphInputs": inputs, "graphOutputs": outputs}}


def document(graphs):
    chip = {"socModel": 60, "contextMetadata": {"info": {"dspArch": 73}}}
    return {"info": {"buildId": BUILD, "graphs": graphs, **chip}}


def flattened(value):
    """As `--unified_qairt_format` writes it."""
    if isinstance(value, dict):
        return {key: flattened(item) for key, item in value.get("info", value).items()}
    return list(map(flattened, value)) if isinstance(value, list) else value


def tensors_of(described):
    """The editable body of every tensor in a document."""
    graphs = (item["info"] for item in described["info"]["graphs"])
    return [t["info"] for body in graphs for t in (*body["graphInputs"], *body["graphOutputs"])]


def parsed(documents):
    return {name: parse_metadata(described, name) for name, described in documents.items()}


@dataclass(frozen=True)
class Export:
    """`layers` gives each part's number of layers. Only the first and the last may have none."""

    layers: tuple = (0, 2, 1)
    contexts: tuple = (64,)
    window: int = 8
    heads: int = 2
    head_size: int = 16
    rope_peak: float = 1.0
    mask_floor: float = -50.0
    graph_name: str = "{phase}_ar{window}_cl{context}_{part}_of_{parts}"

    @property
    def config(self):
        return {
            "num_hidden_layers": sum(self.layers),
            "num_attention_heads": 2 * self.heads,
            "num_key_value_heads": self.heads,
            "head_dim": self.head_size,
            "hidden_size": 48,
            "vocab_size": 384,
        }

    def _cache(self, layer, end, slots):
        shapes = {"key": (self.head_size, slots), "value": (slots, self.head_size)}
        encoding = 0.25 + layer, -128
        return [
            tensor(f"past_{kind}_{layer}_{end}", "UFIXED_POINT_8", (self.heads, 1, *s), *encoding)
            for kind, s in shapes.items()
        ]

    def _graph(self, index, window, context):
        def wide(name, shape, scale, offset=-32768):
            return tensor(name, "UFIXED_POINT_16", (1, *shape), scale, offset)

        def hidden(number):  # names that sort against the order of the parts
            return wide(f"_model_{99 - number}_Add_output_0", (window, 48), 0.5 + number)

        parts, first = len(self.layers), sum(self.layers[:index])
        inputs = [hidden(index) if index else tensor("input_ids", "INT_32", (1, window))]
        outputs = [hidden(index + 1) if index + 1 < parts else wide("logits", (window, 384), 1e-3)]
        if self.layers[index]:
            rows, step = (1, window, self.head_size // 2), self.rope_peak / 32767
            inputs += [wide(f"position_ids_{name}", rows, step) for name in ("cos", "sin")]
            step = -self.mask_floor / 65535
            inputs.append(wide("attention_mask", (1, window, context), step, -65535))
        for layer in range(first, first + self.layers[index]):
            inputs += self._cache(layer, "in", context - window)
            outputs += reversed(self._cache(layer, "out", window))
        phase = "token" if window == 1 else "prompt"
        place = {"window": window, "context": context, "part": index + 1, "parts": parts}
        return graph(self.graph_name.format(phase=phase, **place), inputs, outputs)

    def documents(self):
        """One for each part, by the binary's file name."""
        return {
            f"part{index + 1}.bin": document(
                [self._graph(index, w, c) for c in self.contexts for w in (self.window, 1)]
            )
            for index in range(len(self.layers))
        }
