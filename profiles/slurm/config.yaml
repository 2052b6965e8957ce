# Needs the `slurm` extra, and a working directory and environment that all nodes can see.
# Each large step asks for its own threads and memory. Downloads and publishing stay on this host.
executor: slurm
jobs: 32
local-cores: 2
latency-wait: 60
default-resources:
  mem_mb: 1000 # for the small steps, which declare none
  runtime: 120 # minutes; add slurm_account and slurm_partition here if your cluster needs them
set-resources:
  quantize:
    runtime: 480
  export:
    runtime: 1440 # 2 to 3 hours of work, and the wait in AI Hub's queues
