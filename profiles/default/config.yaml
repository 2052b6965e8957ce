logger: npu-assets # progress in words; -p or --verbose brings Snakemake's own log back
nolock: true # the workflow holds a lock that the kernel frees, so a crash needs no --unlock
rerun-incomplete: true
rerun-triggers: mtime # the key in each path stands for settings, inputs and code
scheduler: greedy # it needs no solver
