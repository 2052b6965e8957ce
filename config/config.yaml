# yaml-language-server: $schema=schema.json
# The shipped entries. Add your own here, or in a file passed with --configfile.
# An entry needs no account unless its comment says so. `npu-assets doctor NAME` says what is
# missing for one, and docs/reference/settings.md describes every key.
models:
  smollm2_135m: # the quickest build
    source: local
    checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    precision: w8a16
    chip: x-elite
    context_length: 1024
    prompt_window: 64

  smollm2_360m_phone: # for Genie on Android, which moves up through the contexts
    source: local
    checkpoint: HuggingFaceTB/SmolLM2-360M-Instruct
    precision: w8a16
    chip: 8-elite
    context_length: [512, 1024, 4096]
    prompt_window: 64

  smollm2_1_7b:
    source: local
    checkpoint: HuggingFaceTB/SmolLM2-1.7B-Instruct
    precision: w4a16
    bits: 4.5
    chip: x-elite
    context_length: 4096
    prompt_window: 128
    validation: {depth: brief}

  granite4_350m: # it calls tools
    source: local
    checkpoint: ibm-granite/granite-4.0-350m
    revision: bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2
    precision: w8a16
    chip: x-elite
    context_length: 1024
    prompt_window: 64

  qwen3_0_6b_local:
    source: local
    checkpoint: Qwen/Qwen3-0.6B
    precision: w8a16
    chip: x-elite
    context_length: 2048
    prompt_window: 128

  llama32_3b_local: # needs Meta's licence on Hugging Face, and 12 GB of RAM
    source: local
    checkpoint: meta-llama/Llama-3.2-3B-Instruct
    precision: w4a16
    chip: x-elite
    context_length: 4096
    prompt_window: 128
    validation: {depth: brief}

  phi35_mini_local: # needs 12 GB of RAM
    source: local
    checkpoint: microsoft/Phi-3.5-mini-instruct
    precision: w4a16
    chip: x-elite
    context_length: 4096
    prompt_window: 128
    validation: {depth: brief}

  gemma3_1b: # needs Google's licence on Hugging Face
    source: local
    checkpoint: google/gemma-3-1b-it
    precision: w8a16
    chip: x-elite
    context_length: 2048
    prompt_window: 64
    validation: {depth: brief}

  phi4_mini: # needs 12 GB of RAM
    source: local
    checkpoint: microsoft/Phi-4-mini-instruct
    precision: w4a16
    chip: x-elite
    context_length: 4096
    prompt_window: 128
    validation: {depth: brief}

  whisper_small: # speech to text; see docs/guides/speech.md
    source: local
    checkpoint: openai/whisper-small
    revision: 973afd24965f72e36ca33b3055d56a652f456b4d
    chip: x-elite

  smolvlm_256m: # chat about pictures; see docs/guides/pictures.md
    source: local
    checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct
    revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
    chip: x-elite

  llama32_3b: # needs an AI Hub token, Meta's licence on Hugging Face, and 80 GB of RAM and swap
    source: hub_export
    hub_model: llama_v3_2_3b_instruct
    checkpoint: meta-llama/Llama-3.2-3B-Instruct
    chip: x-elite
    context_length: 4096

  llama32_1b: # the same, with 50 GB
    source: hub_export
    hub_model: llama_v3_2_1b_instruct
    checkpoint: meta-llama/Llama-3.2-1B-Instruct
    chip: x-elite
    context_length: 4096

  phi35_mini: # Qualcomm's published binaries
    source: hub_prebuilt
    hub_model: phi_3_5_mini_instruct
    checkpoint: microsoft/Phi-3.5-mini-instruct
    chip: x-elite

  qwen3_4b: # the same; the archive holds the tokenizer and config
    source: hub_prebuilt
    hub_model: qwen3_4b
    chip: x-elite

  minilm: # sentence embeddings; see docs/guides/board.md
    source: onnx
    checkpoint: Xenova/all-MiniLM-L6-v2
    revision: 751bff37182d3f1213fa05d7196b954e230abad9
    path: onnx/model.onnx
    shapes: {batch_size: 1, sequence_length: 128}
    calibration: example:sentences.npz
    precision: w8a16
    chip: iq-9075
    validation: {min_cosine: 0.99, padding_mask: attention_mask}
