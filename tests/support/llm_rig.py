"""Building a checkpoint's graphs, and running them without GenAI on the CPU or the emulator."""

import json
from functools import partial

import numpy as np
import onnx
import onnxruntime
from scipy.special import log_softmax

from npu_assets.base.isolation import isolated
from npu_assets.graphs.split import split
from npu_assets.graphs.writer import write_graphs
from npu_assets.models.architecture import read_decoder
from npu_assets.models.rope import read_ropes
from npu_assets.qnn.provider import session_options
from npu_assets.quantize.quantizer import quantize
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.twin import write_twin
from support.projects import REPOSITORY
from support.tokenizers import write_bundle_tokenizer


def random_tokens(count, length, seed=0):
    return np.random.default_rng(seed).integers(0, 384, (count, length)).tolist()


def quantize_toy(checkpoint, folder, precision="w8a16", context=64, sequences=None, **options):
    folder.mkdir(exist_ok=True)
    tokens = folder / "tokens.json"
    tokens.write_text(json.dumps({"sequences": sequences or random_tokens(16, 32)}))
    paths = {"tokens": tokens, "output": folder / "quantized", "work": folder / "work"}
    quantize(checkpoint=checkpoint, precision=precision, context_length=context, **paths, **options)
    return paths["output"]


def build_graphs(
    checkpoint, folder, precision="w8a16", context=64, window=16, layers_per_part=None, **options
):
    quantized = quantize_toy(checkpoint, folder, precision, context, **options)
    sizes, plan = {"context_length": context, "prompt_window": window}, folder / "split.json"
    split(
        checkpoint=checkpoint,
        precision=precision,
        output=plan,
        layers_per_part=layers_per_part,
        **sizes,
    )
    write_graphs(quantized=quantized, split=plan, output=folder / "graphs", **sizes)
    return folder / "graphs"


def divergence(exact, noisy):
    """Mean KL divergence of two arrays of logits."""
    p, q = log_softmax(exact, axis=-1), log_softmax(noisy, axis=-1)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def encodings(path):
    """Scale and zero point of each quantised tensor."""
    graph = onnx.load(path, load_external_data=False).graph
    scalars = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer if not t.dims}
    return {
        (node.output if node.op_type == "QuantizeLinear" else node.input)[0]: (
            float(scalars[node.input[1]]),
            int(scalars[node.input[2]]),
        )
        for node in graph.node
        if node.op_type.endswith("uantizeLinear") and node.input[1] in scalars
    }


def _session(path, emulator):
    if emulator:
        options = {"soc_model": "60", "offload_graph_io_quantization": "0"}
        settings = session_options(options, {"session.disable_cpu_ep_fallback": "1"})
    else:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, settings, enable_fallback=False)


class Runner:
    """Feeds whole windows to the prompt graphs and the rest to the token graphs."""

    def __init__(self, checkpoint, graphs, context=64, window=16, emulator=False):
        self.context, self.window = context, window
        self.decoder = decoder = read_decoder(checkpoint)
        ropes = read_ropes(decoder.config, decoder.head_size).values()
        names = ("position_ids_cos", "position_ids_sin")
        self.rope = {
            rope.prefix + name: table
            for rope in ropes
            for name, table in zip(names, rope.tables(context), strict=True)
        }
        self.encodings, self.sessions = {}, {}
        for size, kind in ((window, "prompt"), (1, "token")):
            paths = sorted(graphs.glob(f"{kind}_*.onnx"), key=lambda p: int(p.stem.split("_")[1]))
            self.sessions[size] = [_session(path, emulator) for path in paths]
            for path in paths:
                self.encodings |= encodings(path)

    def _step(self, ids, start, cache):
        size, past = len(ids), self.context - len(ids)
        visible = np.hstack([np.tile(np.arange(past) < start, (size, 1)), np.tri(size, dtype=bool)])
        feed = {"input_ids": np.array([ids], np.int32)}
        feed["attention_mask"] = (visible * 65535).astype(np.uint16)[None, None]
        for name, table in (pair for pair in self.rope.items() if pair[0] in self.encodings):
            scale, zero = self.encodings[name]
            stored = np.rint(table[None, None, start : start + size] / scale) + zero
            feed[name] = stored.astype(np.uint16)
        for name, slots in cache.items():
            ordered = slots[:, :, :past].swapaxes(2, 3) if "key" in name else slots[:, :, :past]
            feed[f"{name}_in"] = np.ascontiguousarray(ordered)
        for session in self.sessions[size]:
            results = session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})
            feed.update(zip((x.name for x in session.get_outputs()), results, strict=True))
        for name, slots in cache.items():
            new = feed[f"{name}_out"]
            slots[:, :, start : start + size] = new.swapaxes(2, 3) if "key" in name else new
        scale, zero = self.encodings["logits"]
        return (feed["logits"][0].astype(np.float32) - zero) * scale

    def logits(self, ids):
        """Unused cache slots hold extreme bytes, which only a sound mask hides."""
        shape = self.decoder.kv_heads, 1, self.context, self.decoder.head_size
        noise = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), shape)
        layers = range(self.decoder.layers)
        cache = {f"past_{kind}_{i}": noise.copy() for i in layers for kind in ("key", "value")}
        rows, start = [], 0
        while start < len(ids):
            size = self.window if start + self.window <= len(ids) else 1
            rows.append(self._step(ids[start : start + size], start, cache))
            start += size
        return np.concatenate(rows)


def emulated_logits(checkpoint, graphs, *sequences):
    return np.concatenate([*map(Runner(checkpoint, graphs, emulator=True).logits, sequences)])


def isolated_here(function, *arguments):
    """Call a function of the tests in a process of its own."""
    env = {"PYTHONPATH": str(REPOSITORY / "tests")}
    return isolated(partial(function, *arguments), function.__name__, env=env)


def add_twin(checkpoint, folder):
    """Write the twin of the graphs and the tokenizer that are in `folder`."""
    made = {"graphs": folder / "graphs", "tokenizer": folder / "tokenizer"}
    write_twin(**made, checkpoint=checkpoint, output=folder / "twin")
    return folder / "twin"


def twin_of(checkpoint, folder, **options):
    build_graphs(checkpoint, folder, **options)
    write_bundle_tokenizer(checkpoint=checkpoint, output=folder / "tokenizer")
    return add_twin(checkpoint, folder)


def genai_logits(twin, tokens):
    """All but the last few tokens go in as two prompts, and those as generated ones."""
    session = load_model(twin).start()
    rows = [*session.score(tokens[:21]), *session.score(tokens[21:-4])]
    for token in tokens[-4:]:
        session.force(token)
        rows.append(session.logits())
    return np.stack(rows)
