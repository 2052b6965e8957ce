"""genai_config.json tells ONNX Runtime GenAI how to run the stages."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.runtime import LOW_MEMORY_NEEDS_UNSHARED, Runtime, Sampling
from npu_assets.llm.decoder_network import DecoderNetwork, read_network
from npu_assets.runtimes.genai import cache, embedding_lookup, running_state, stages
from npu_assets.text.generation_defaults import DEFAULT_TOP_K, choose_sampling
from npu_assets.text.token_ids import TokenIds, read_default_sampling, read_token_ids

CONFIG = "genai_config.json"
_LAST_WINDOW_ONLY = {"is_lm_head": True}
_NEVER_RUN = {"run_on_prompt": False, "run_on_token_gen": False}


def name_token_ids(ids: TokenIds) -> dict[str, Any]:
    """Return the special token ids under the keys that GenAI reads."""
    return {f"{role}_token_id": value for role, value in ids.model_dump().items()}


def _describe_cpu_stage(path: Path) -> dict[str, Any]:
    graph = onnx.load(path, load_external_data=False).graph
    return {
        "filename": path.name,
        "inputs": [value.name for value in graph.input],
        "outputs": [value.name for value in graph.output],
        "session_options": {"provider_options": [], "intra_op_num_threads": 1},
    }


def _make_pipeline(network: DecoderNetwork, cpu_stages: Path) -> dict[str, Any]:
    """Return the stages, in the order in which they run."""
    pipeline = {
        "position_processor": _describe_cpu_stage(cpu_stages / stages.POSITIONS_FILE),
        "quantizer": _describe_cpu_stage(cpu_stages / stages.QUANTIZER_FILE),
    }
    for stage in network.stages:
        inputs, outputs = cache.list_stage_ports(network, stage)
        pipeline[stage.name] = {
            "filename": stage.wrapper,
            "inputs": inputs,
            "outputs": outputs,
            "run_on_prompt": stage in network.prompt,
            "run_on_token_gen": stage in network.token,
        }
    head = network.prompt[-1]
    if not head.layers:
        pipeline[head.name] |= _LAST_WINDOW_ONLY
    pipeline["dequantizer"] = (
        _describe_cpu_stage(cpu_stages / stages.DEQUANTIZER_FILE) | _LAST_WINDOW_ONLY
    )
    if network.embedding_ports:
        pipeline["image_inputs"] = (
            _describe_cpu_stage(cpu_stages / embedding_lookup.CLAIM_FILE) | _NEVER_RUN
        )
    # The provider pools the graphs that no session claims, and then cannot load their binary again.
    never = {"inputs": [], "outputs": [], **_NEVER_RUN}
    return pipeline | {stage.name: {"filename": stage.wrapper, **never} for stage in network.unused}


def make_genai_config(
    network: DecoderNetwork, ids: TokenIds, cpu_stages: Path, session: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the content of genai_config.json, with greedy decoding.

    `session` holds the options for the graphs' stages. They take it from the decoder, the one place
    that an application can change through GenAI's `Config`.
    """
    past, present = cache.PAST, cache.PRESENT
    if network.running_state:
        past, present = past | running_state.PAST, present | running_state.PRESENT
    decoder = {
        "session_options": {"log_id": "npu-assets", "provider_options": [], **session},
        "head_size": network.head_size,
        "hidden_size": network.hidden_size or network.kv_heads * network.head_size,
        "num_attention_heads": network.kv_heads,
        "num_key_value_heads": network.kv_heads,
        "num_hidden_layers": network.layers,  # GenAI finds the cache's buffers by their names
        "inputs": {
            "input_ids": stages.GENAI_TOKENS,
            "attention_mask": "unused",  # by default GenAI would feed the graphs' own mask
            **{f"past_{kind}_names": pattern for kind, pattern in past.items()},
        },
        "outputs": {
            "logits": stages.GENAI_LOGITS,
            **{f"present_{kind}_names": pattern for kind, pattern in present.items()},
        },
        "sliding_window": {
            "window_size": network.window,
            "alignment": "left",
            "slide_key_value_cache": False,
            "slide_inputs": False,  # GenAI would pad, and count the padding as tokens
        },
        "pipeline": [_make_pipeline(network, cpu_stages)],
    }
    model = {
        "type": "decoder-pipeline",
        "context_length": network.max_tokens,
        "vocab_size": network.vocab_size,
        **name_token_ids(ids),
        "decoder": decoder,
    }
    search = {
        "max_length": network.max_tokens,
        "past_present_share_buffer": True,
        "do_sample": False,
    }
    return {"model": model, "search": search}


def set_sampling(config: dict[str, Any], sampling: Sampling) -> None:
    """Make `sampling` the default of a genai_config.json, in the place of any that it had."""
    search = {k: v for k, v in config["search"].items() if k not in Sampling.model_fields}
    search |= sampling.model_dump(exclude_none=True) | {"do_sample": sampling.is_random}
    if sampling.is_random:
        search["top_k"] = min(sampling.top_k or DEFAULT_TOP_K, config["model"]["vocab_size"])
    config["search"] = search


def _make_session_options(runtime: Runtime) -> dict[str, Any]:
    options: dict[str, Any] = runtime.provider_options()
    if wanted := runtime.device_filtering_options:
        options["device_filtering_options"] = wanted.model_dump(exclude_none=True)
    session = {"provider_options": [{"QNN": options}], "intra_op_num_threads": 1}
    if runtime.log_level:
        session["log_severity_level"] = runtime.log_severity_level
    return session


def _release_prompt_graphs(network: DecoderNetwork, pipeline: dict[str, Any]) -> None:
    """Each token graph frees its part's prompt graph, which GenAI loads again for the next turn."""
    if any(stage.graph.shared_weights_bytes for stage in network.stages):
        raise BuildError(LOW_MEMORY_NEEDS_UNSHARED)
    for prompt, token in zip(network.prompt, network.token, strict=True):
        pipeline[token.name]["reset_session_idx"] = list(pipeline).index(prompt.name)


def write_config(
    *, layout: Path, tokenizer: Path, stages: Path, runtime: Runtime, output: Path
) -> None:
    """Write a bundle's genai_config.json, with the entry's provider options and sampling."""
    network = read_network(layout)
    config = make_genai_config(
        network, read_token_ids(tokenizer), stages, _make_session_options(runtime)
    )
    set_sampling(config, choose_sampling(runtime.sampling, read_default_sampling(tokenizer)))
    if runtime.low_memory:
        _release_prompt_graphs(network, config["model"]["decoder"]["pipeline"][0])
    files.write_json(output, config)
