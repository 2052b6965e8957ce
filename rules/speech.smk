# `source: local` with a Whisper: checkpoint -> graphs -> context binaries -> a staged bundle; and
# the twin, with the checks that only speech has. It needs a checkpoint.

SPEECH = "{model}-{precision}-{key}"
SPEECH_FOR_CHIP = "{model}-{precision}-{chip}-{key}"


rule speech_graphs:
    """Write Whisper's encoder and decoder, and quantise them if the entry is not at fp16."""
    input:
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/speech_graphs/{SPEECH}"),
    log:
        f"logs/speech_graphs/{SPEECH}.log",
    benchmark:
        f"logs/speech_graphs/{SPEECH}.tsv"
    threads: 4
    resources:
        mem_mb=memory(1500, checkpoint=3),
    params:
        settings("checkpoint calibration entry.layers_per_part", check_inputs=True),
    shell:
        step("speech.graphs:write_graphs")


rule compile_speech:
    """Compile Whisper's graphs for the NPU."""
    input:
        graphs=need(rules.speech_graphs),
        environment=need(environment),
    output:
        directory(f"build/compile_speech/{SPEECH_FOR_CHIP}"),
    log:
        f"logs/compile_speech/{SPEECH_FOR_CHIP}.log",
    benchmark:
        f"logs/compile_speech/{SPEECH_FOR_CHIP}.tsv"
    priority: 1
    resources:
        mem_mb=memory(1500, graphs=10, largest="*.data"),
    params:
        settings("chip"),
    shell:
        step("graphs.chains:compile_chains")


rule assemble_speech:
    """Wrap the binaries, and assemble Whisper's bundle."""
    input:
        binaries=need(rules.compile_speech),
        graphs=need(rules.speech_graphs),
        checkpoint=need(checkpoint_of),
        notices=need(base_of, of="with_notices"),
    output:
        directory(f"build/assemble_speech/{NAMED}"),
    log:
        f"logs/assemble_speech/{NAMED}.log",
    params:
        settings(
            "checkpoint notices=with_notices.checkpoint chip runtime settings=asked name=title"
            " source=provenance +tools.versions"
        ),
    shell:
        step("speech.assemble:assemble")


rule speech_twin:
    """Build Whisper's twin, which runs the same graphs on any CPU."""
    input:
        graphs=need(rules.speech_graphs),
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/speech_twin/{SPEECH}"),
    log:
        f"logs/speech_twin/{SPEECH}.log",
    params:
        settings("checkpoint"),
    shell:
        step("speech.folder:write_twin")


rule float_speech:
    """Transcribe the evaluation recordings with the float model."""
    input:
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/float_speech/{MODEL}"),
    log:
        f"logs/float_speech/{MODEL}.log",
    benchmark:
        f"logs/float_speech/{MODEL}.tsv"
    resources:
        mem_mb=memory(800, checkpoint=1.5),
    params:
        settings("checkpoint data tasks", check_inputs=True),
    shell:
        step("speech.evaluation:transcribe_in_float")


rule check_speech_twin:
    """Compare the twin's transcripts with the float model's."""
    input:
        twin=need(rules.speech_twin),
        in_float=need(rules.float_speech),
    output:
        f"build/check_speech_twin/{SPEECH}.json",
    log:
        f"logs/check_speech_twin/{SPEECH}.log",
    benchmark:
        f"logs/check_speech_twin/{SPEECH}.tsv"
    resources:
        mem_mb=memory(800, twin=6),
    params:
        settings(
            "data tasks calibration max_kl entry.validation.max_wer_rise"
            " entry.validation.max_task_drop",
            kind="check",
        ),
    shell:
        step("speech.twin_level:check")


rule record_speech:
    """Record the twin's logits, for the emulator and devices to match."""
    input:
        twin=need(rules.speech_twin),
        in_float=need(rules.float_speech),
    output:
        directory(f"build/record_speech/{SPEECH}"),
    log:
        f"logs/record_speech/{SPEECH}.log",
    resources:
        mem_mb=memory(800, twin=6),
    params:
        settings(),
    shell:
        step("speech.twin_recording:record")


rule speech_replay:
    """Record what each of Whisper's graphs takes and gives."""
    input:
        binaries=need(rules.compile_speech),
        twin=need(rules.speech_twin),
        recorded=need(rules.record_speech),
    output:
        directory(f"build/speech_replay/{SPEECH_FOR_CHIP}"),
    log:
        f"logs/speech_replay/{SPEECH_FOR_CHIP}.log",
    resources:
        mem_mb=memory(800, twin=6),
    params:
        settings("min_sqnr_db=entry.validation.min_replay_sqnr_db"),
    shell:
        step("speech.twin_recording:record_replay")


rule check_speech_emulator:
    """Run Whisper on Qualcomm's emulator."""
    input:
        bundle=need(rules.assemble_speech, of="trial"),
        recorded=need(rules.record_speech),
        replay=need(rules.speech_replay),
    output:
        f"build/check_speech_emulator/{SPEECH_FOR_CHIP}.json",
    log:
        f"logs/check_speech_emulator/{SPEECH_FOR_CHIP}.log",
    benchmark:
        f"logs/check_speech_emulator/{SPEECH_FOR_CHIP}.tsv"
    resources:
        mem_mb=memory(1000, bundle=2),
    params:
        settings(
            "max_kl=entry.validation.max_emulator_kl minutes=entry.validation.emulator_minutes",
            kind="check",
        ),
    shell:
        step("speech.emulator_level:check")


rule estimate_speech_speed:
    """Look up Qualcomm's published speed for a Whisper of this size."""
    input:
        checkpoint=need(checkpoint_of),
    output:
        f"build/estimate_speech_speed/{SPEECH_FOR_CHIP}.json",
    log:
        f"logs/estimate_speech_speed/{SPEECH_FOR_CHIP}.log",
    localrule: True
    params:
        settings("checkpoint chip precision"),
    shell:
        step("report.speech_estimates:write_speed")
