# Checkpoints and memory figures are those of the recipes in qai-hub-models 0.65.0.

llama_v3_2_1b_instruct:
  checkpoint: meta-llama/Llama-3.2-1B-Instruct
  billions: 1.2
  memory_gb: 50
  environment: export

llama_v3_2_3b_instruct:
  checkpoint: meta-llama/Llama-3.2-3B-Instruct
  billions: 3.2
  memory_gb: 80
  environment: export

llama_v3_8b_instruct:
  checkpoint: meta-llama/Meta-Llama-3-8B-Instruct
  billions: 8
  memory_gb: 150
  environment: export

llama_v3_1_8b_instruct:
  checkpoint: meta-llama/Meta-Llama-3.1-8B-Instruct
  billions: 8
  memory_gb: 150
  environment: export

llama_v3_1_sea_lion_3_5_8b_r:
  checkpoint: aisingapore/Llama-SEA-LION-v3.5-8B-R
  billions: 8
  memory_gb: 150
  environment: export

llama_v3_elyza_jp_8b:
  checkpoint: elyza/Llama-3-ELYZA-JP-8B
  billions: 8
  memory_gb: 150
  environment: export

llama_v3_taide_8b_chat:
  checkpoint: taide/Llama3-TAIDE-LX-8B-Chat-Alpha1
  billions: 8
  memory_gb: 150
  environment: export

falcon_v3_7b_instruct:
  checkpoint: tiiuae/Falcon3-7B-Instruct
  billions: 7.5
  memory_gb: 150
  environment: export

qwen3_0_6b:
  checkpoint: Qwen/Qwen3-0.6B
  billions: 0.6
  memory_gb: 8
  published: true

qwen3_1_7b:
  checkpoint: Qwen/Qwen3-1.7B
  billions: 1.7
  memory_gb: 16
  published: true

qwen3_4b:
  checkpoint: Qwen/Qwen3-4B
  billions: 4
  memory_gb: 40
  published: true

qwen3_4b_instruct_2507:
  checkpoint: Qwen/Qwen3-4B-Instruct-2507
  billions: 4
  memory_gb: 40
  published: true

qwen3_8b:
  checkpoint: Qwen/Qwen3-8B
  billions: 8.2
  memory_gb: 40
  published: true

smollm2_1_7b_it:
  checkpoint: HuggingFaceTB/SmolLM2-1.7B-Instruct
  billions: 1.7
  memory_gb: 40
  published: true

phi_3_5_mini_instruct:
  checkpoint: microsoft/Phi-3.5-mini-instruct
  billions: 3.8
  published: true
  bare: true
