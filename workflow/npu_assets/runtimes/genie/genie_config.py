"""The genie_config step writes the files with which Genie runs the binaries, or why it cannot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.chips import Chip
from npu_assets.config.runtime import Runtime, Sampling
from npu_assets.llm.arrange import list_contexts
from npu_assets.llm.decoder_network import DecoderNetwork, read_network
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.rope import read_ropes
from npu_assets.models.wrapped_decoders import get_rope_axes
from npu_assets.qnn.metadata import read_metadata
from npu_assets.qnn.ports import Port
from npu_assets.qnn.tensor_names import EMBEDDING_TABLE
from npu_assets.runtimes.genie.graphs import find_graph_faults
from npu_assets.runtimes.genie.rope import NO_ROPE, to_genie
from npu_assets.runtimes.genie.sliding_window import list_required_releases
from npu_assets.runtimes.obstacle import OBSTACLE
from npu_assets.text.generation_defaults import DEFAULT_TOP_K, choose_sampling
from npu_assets.text.token_ids import TokenIds, read_default_sampling, read_token_ids
from npu_runner.sessions.genie import LINEAR_ATTENTION

CONFIG, BACKEND = "genie_config.json", "htp_backend_ext_config.json"

_TOKENIZER, _OWN_TOKENIZER = "tokenizer.json", "genie_tokenizer.json"
_IDLE_CONTEXTS = " Without Genie only one context is used, so compiling the others gains nothing."
_RPC_LATENCY = 100


def _add_version(**values: Any) -> dict[str, Any]:
    return {"version": 1, **{key.replace("_", "-"): value for key, value in values.items()}}


def _make_sampler(sampling: Sampling, network: DecoderNetwork) -> dict[str, Any]:
    sampler = _add_version(greedy=True, temp=0.0, top_k=1)  # with `greedy` alone it samples
    if sampling.is_random:
        sampler = _add_version(
            temp=sampling.temperature or 1.0,
            top_k=min(sampling.top_k or DEFAULT_TOP_K, network.vocab_size),
            top_p=sampling.top_p or 1.0,
        )
    if sampling.random_seed is not None:
        sampler["seed"] = sampling.random_seed
    if factor := sampling.repetition_penalty:
        sampler["token-penalty"] = _add_version(
            penalize_last_n=network.context, repetition_penalty=factor
        )
    return sampler


def _make_dialog(
    network: DecoderNetwork,
    binaries: Sequence[str],
    ropes: Sequence[Mapping[str, Any]],
    ids: TokenIds,
    sampling: Sampling,
    tokenizer: str,
) -> dict[str, Any]:
    """Threads, cores and polling are as in the configs that AI Hub writes."""
    htp = _add_version(
        use_mmap=True, spill_fill_bufsize=0, mmap_budget=0, poll=True, cpu_mask="0xe0"
    )
    htp |= {"kv-dim": network.head_size, "allow-async-init": False}
    rope = ropes if ropes[1:] else next(iter(ropes), NO_ROPE)
    model = _add_version(
        type="binary", binary=_add_version(ctx_bins=binaries), positional_encoding=rope
    )
    if network.running_state:
        model[LINEAR_ATTENTION] = True
    backend = _add_version(type="QnnHtp", QnnHtp=htp, extensions=BACKEND)
    # Genie would put a BOS before every turn. The prompt format has it once.
    tokens = {"bos_token": -1, "eos_token": ids.eos}
    return _add_version(
        type="basic",
        context=_add_version(size=network.context, n_vocab=network.vocab_size, **tokens),
        sampler=_make_sampler(sampling, network),
        tokenizer=_add_version(path=tokenizer),
        engine=_add_version(n_threads=3, backend=backend, model=model),
    )


def describe_embedding_table(port: Port) -> dict[str, Any]:
    """Return the settings with which Genie looks up rows for a decoder's first input."""
    encoding = {"scale": port.scale, "offset": -port.zero_point}
    size = port.shape[-1]
    return _add_version(
        type="lut", lut_path=EMBEDDING_TABLE, size=size, datatype="ufixed16", quant_param=encoding
    )


def _make_backend(chip: Chip, runtime: Runtime, shared: bool) -> dict[str, Any]:
    latency = _RPC_LATENCY if runtime.rpc_control_latency is None else runtime.rpc_control_latency
    core = {"perf_profile": runtime.htp_performance_mode, "rpc_control_latency": latency}
    device = {"soc_model": chip.soc_model, "dsp_arch": f"v{chip.hexagon}"}
    if runtime.device_id is not None:
        device["device_id"] = runtime.device_id
    return {
        "devices": [{**device, "cores": [{"core_id": 0, **core}]}],
        "memory": {"mem_type": "shared_buffer"},
        "context": {"weight_sharing_enabled": shared},
    }


def _write_tokenizer(source: Path, folder: Path) -> str:
    """Genie decodes a token at a time, so a step that strips a leading space would strip all."""
    content = files.read_json(source / _TOKENIZER)
    steps = (content.get("decoder") or {}).get("decoders", [])
    kept = [step for step in steps if step.get("type") != "Strip"]
    if kept == steps:
        return _TOKENIZER
    content["decoder"]["decoders"] = kept
    files.write_json(folder / _OWN_TOKENIZER, content)
    return _OWN_TOKENIZER


def write_config(
    *,
    metadata: Path,
    layout: Path,
    tokenizer: Path,
    checkpoint: Path,
    chip: Chip,
    runtime: Runtime,
    required: bool,
    source: str = "local",
    output: Path,
) -> None:
    """Write Genie's config files, or else the reason why it cannot run the model.

    If Genie is `required`, that reason is an error.
    """
    network, config = read_network(layout), read_config(checkpoint)
    binaries = {f"{path.stem}.bin": read_metadata(path) for path in files.members(metadata)}
    output.mkdir()
    try:
        if get_rope_axes(config):
            raise BuildError("Genie's M-RoPE has one fixed grid, and pictures differ in shape.")
        stated = read_ropes(config, network.head_size).values()
        taken = (rope for rope in stated if network.find_port("rope_cos", rope.prefix))
        ropes = [to_genie(rope, network.context) for rope in taken]
        if fault := next(find_graph_faults(binaries), None):
            raise BuildError(fault)
        list_required_releases(network, checkpoint, source)
    except BuildError as error:
        if required:
            raise BuildError(
                f"`runtimes` asks for genie, which cannot run this model. {error} Take it out."
            ) from error
        idle = _IDLE_CONTEXTS if list_contexts(binaries)[1:] else ""
        (output / OBSTACLE).write_text(f"{error}{idle}", encoding="utf-8")
        return
    ids, words = read_token_ids(tokenizer), _write_tokenizer(tokenizer, output)
    sampling = choose_sampling(runtime.sampling, read_default_sampling(tokenizer))
    dialog = _make_dialog(network, sorted(binaries), ropes, ids, sampling, words)
    if port := network.find_port("embeddings"):
        dialog["embedding"] = describe_embedding_table(port)
    files.write_json(output / CONFIG, {"dialog": dialog})
    shared = any(binary.shares_weights for binary in binaries.values())
    files.write_json(output / BACKEND, _make_backend(chip, runtime, shared))
