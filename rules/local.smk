# `source: local`: checkpoint -> quantised graphs -> context binaries, and the twin.
# It needs a checkpoint and its tokenizer files.

QUANTIZED = "{model}-{precision}-ctx{context_length}-{key}"
SHAPED = "{model}-{precision}-ctx{context_length}-window{prompt_window}-{key}"
GRAPHS = "{model}-{precision}-ctx{graph_context}-window{prompt_window}-{key}"
COMPILED = "{model}-{precision}-ctx{context_length}-window{prompt_window}-{chip}-{key}"


def part_names(plan):
    """Name the context binaries, whose number is known only once `split` has run."""
    matched = glob_wildcards(rules.split.output[0], [flow.path(rules.split, plan)])._asdict()
    split = checkpoints.split.get(**{name: value for name, (value,) in matched.items()})
    parts = count_parts(Path(split.output[0]))
    return binaries_for(parts, plan.prompt_window, plan.contexts, shared=plan.shared)


def head_first(wildcards):
    """The embedding, and then other short jobs, fill the cores that the last layers leave idle."""
    return 1 + part_number(wildcards.part) / 1000


checkpoint split:
    """Check the checkpoint, and divide its layers into parts."""
    input:
        checkpoint=need(checkpoint_of),
    output:
        f"build/split/{SHAPED}.json",
    log:
        f"logs/split/{SHAPED}.log",
    priority: 2  # it finds a bad checkpoint before any slow step starts
    params:
        settings(
            "checkpoint precision context_length prompt_window entry.layers_per_part entry.bits"
        ),
    shell:
        step("graphs.split:split")


rule calibration_tokens:
    """Tokenise the calibration text."""
    input:
        tokenizer=need(rules.tokenizer),
    output:
        f"build/calibration_tokens/{MODEL}.json",
    log:
        f"logs/calibration_tokens/{MODEL}.log",
    params:
        settings(
            "chats text=calibration picture_calibration length=calibration_length"
            " total=entry.calibration_tokens"
        ),
    shell:
        step("text.calibration_tokens:write_tokens")


rule quantize:
    """Rotate, calibrate and quantise, a layer at a time."""
    input:
        checkpoint=need(checkpoint_of),
        tokens=need(rules.calibration_tokens),
        pictures=need(with_tower(rules.picture_calibration)),
    output:
        directory(f"build/quantize/{QUANTIZED}"),
    log:
        f"logs/quantize/{QUANTIZED}.log",
    benchmark:
        f"logs/quantize/{QUANTIZED}.tsv"
    threads: 4
    resources:
        mem_mb=memory(1000, checkpoint=0.6),
    params:
        settings("checkpoint precision context_length entry.bits entry.head_bits"),
    shell:
        step("quantize.quantizer:quantize")


rule write_graphs:
    """Write the prompt and token graphs of every part, for one context."""
    input:
        quantized=need(rules.quantize),
        split=need(rules.split),
    output:
        directory(f"build/write_graphs/{GRAPHS}"),
    log:
        f"logs/write_graphs/{GRAPHS}.log",
    params:
        settings("context_length=graph_context prompt_window"),
    shell:
        step("graphs.writer:write_graphs")


rule compile:
    """Compile the graphs for the NPU."""
    input:
        graphs=need(rules.write_graphs, of="for_each_context"),
        split=need(rules.split),
        environment=need(environment),
    output:
        directory(f"build/compile/{COMPILED}/{{part}}"),
    log:
        f"logs/compile/{COMPILED}.{{part}}.log",
    benchmark:
        f"logs/compile/{COMPILED}.{{part}}.tsv"
    priority: head_first
    resources:
        mem_mb=memory(700, graphs=8, largest="*.data"),
    params:
        settings("chip contexts prompt_window"),
    shell:
        step("graphs.compile:compile_part") + " --part {wildcards.part:q}"


rule gather:
    """Gather the compiled parts."""
    input:
        parts=need(rules.compile, parts=part_names),
    output:
        directory(f"build/gather/{COMPILED}"),
    log:
        f"logs/gather/{COMPILED}.log",
    localrule: True
    params:
        settings("+shared"),
    shell:
        step("graphs.binaries:gather")


rule twin:
    """Build the twin, which runs the same graphs on any CPU."""
    input:
        graphs=need(rules.write_graphs),
        checkpoint=need(checkpoint_of),
        tokenizer=need(rules.bundle_tokenizer),
    output:
        directory(f"build/twin/{SHAPED}"),
    log:
        f"logs/twin/{SHAPED}.log",
    params:
        settings("checkpoint"),
    shell:
        step("runtimes.genai.twin:write_twin")


rule record:
    """Record the twin's results, for the emulator and devices to match."""
    input:
        twin=need(rules.twin),
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/record/{SHAPED}"),
    log:
        f"logs/record/{SHAPED}.log",
    resources:
        mem_mb=memory(800, twin=2.3),
    params:
        settings("checkpoint +tools.versions"),
    shell:
        step("validate.twin_recording:record")
