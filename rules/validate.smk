# Staged bundle -> check results -> one verdict, and the page that shows it.
# It needs a staged bundle, and recorded results to compare it with. A failed check is a
# result, not a failed job, and it runs again in the next build.
#
# The emulator gets an entry's `trial`: the same bundle without the settings that cannot change a
# number, and without weight sharing, which it cannot load.


def bundle(plan):
    """Choose the rule that stages the bundle. Language models and board models meet here."""
    if plan.is_encoder:
        return rules.assemble_encoder
    by_source = {
        "onnx": rules.assemble_onnx,
        "litert": rules.assemble_litert,
        "speech": rules.assemble_speech,
    }
    return by_source.get(plan.source, rules.assemble)


def recorded(plan):
    """Choose the rule that records expected results. Delivered binaries have none."""
    if plan.has_tower:
        return rules.record_picture
    by_source = {
        "local": rules.record,
        "onnx": rules.record_onnx,
        "litert": rules.record_litert,
        "speech": rules.record_speech,
    }
    return by_source.get(plan.source)


def emulator_checks(plan):
    """Choose the rules of the emulator level."""
    if plan.source in ("onnx", "litert"):
        return rules.check_board
    if plan.source == "speech":
        return rules.check_speech_emulator
    if plan.source == "local" and plan.brief:
        return rules.check_first_layers
    by_runtime = {"genai": rules.check_emulator, "genie": rules.check_genie}
    return [by_runtime.get(runtime) for runtime in plan.runtimes]


def checks(plan):
    """List the checks of every level that is not skipped."""
    chosen = [rules.check_structure]
    if plan.source == "local":
        chosen.append(rules.check_traffic)
        if "twin" not in plan.skipped:
            chosen += [rules.check_twin, rules.check_tasks if plan.tasks else None]
            chosen.append(with_tower(rules.check_pictures))
    if plan.source == "speech":
        chosen.append(rules.check_speech_twin)
    if plan.is_encoder:
        chosen.append(encoder_checks)
    if "emulator" not in plan.skipped:
        chosen += [emulator_checks, with_tower(rules.check_tower)]
    return [*chosen, (rules.check_device, plan.for_each_device)]


def speed_estimate(plan):
    """Choose the rule that estimates a language model's or a Whisper's speed."""
    if plan.source == "speech":
        return rules.estimate_speech_speed
    return None if plan.source in ("onnx", "litert") else rules.estimate_speed


def media(plan):
    """Choose the rule whose folder holds the report's recordings or pictures."""
    if plan.has_tower and "twin" not in plan.skipped:
        return rules.float_pictures
    return rules.float_speech if plan.source == "speech" else None


rule check_structure:
    """Read the binaries back, and check that the bundle fits together."""
    input:
        bundle=need(bundle),
    output:
        f"build/check_structure/{NAMED}.json",
    log:
        f"logs/check_structure/{NAMED}.log",
    params:
        settings("entry.validation.max_memory_mb tools.sdk +tools.readers", kind="check"),
    shell:
        step("validate.structure_level:check_structure")


rule check_traffic:
    """Add up what the graphs read from main memory."""
    input:
        parts=need(rules.compile, parts=part_names),
        quantized=need(rules.quantize),
    output:
        f"build/check_traffic/{COMPILED}.json",
    log:
        f"logs/check_traffic/{COMPILED}.log",
    localrule: True
    params:
        settings("entry.bits +shared", kind="check"),
    shell:
        step("validate.ddr_traffic:check")


rule check_twin:
    """Compare the twin with the float model."""
    input:
        twin=need(rules.twin),
        graphs=need(rules.write_graphs),
        quantized=need(rules.quantize),
        checkpoint=need(checkpoint_of),
        calibration=need(rules.calibration_tokens),
    output:
        f"build/check_twin/{SHAPED}.json",
    log:
        f"logs/check_twin/{SHAPED}.log",
    benchmark:
        f"logs/check_twin/{SHAPED}.tsv"
    threads: 2
    resources:
        mem_mb=memory(2500, twin=2.3),
    params:
        settings(
            "checkpoint brief limits.max_kl limits.max_generation_kl limits.max_text_kind_kl"
            " limits.min_part_sqnr_db entry.validation.max_overshoot entry.validation.answers"
            " text=evaluation",
            kind="check",
            check_inputs=lambda plan: plan.entry.validation.text,
        ),
    shell:
        step("validate.twin_level:check")


rule check_emulator:
    """Run every graph through GenAI, on the emulator of the release that compiled it."""
    input:
        bundle=need(rules.assemble, of="trial"),
        expected=need(recorded),
        environment=need(older_compiler),
    output:
        f"build/check_emulator/{FOR_CHIP}.json",
    log:
        f"logs/check_emulator/{FOR_CHIP}.log",
    benchmark:
        f"logs/check_emulator/{FOR_CHIP}.tsv"
    resources:
        mem_mb=memory(800, bundle=2),
    params:
        settings(
            "max_kl=entry.validation.max_emulator_kl shipped=ships_unshared"
            " answers=emulator_answers",
            kind="check",
        ),
    shell:
        step("validate.emulator_level:check")


rule check_genie:
    """Run every graph through Genie, on the emulator of the release that compiled it."""
    input:
        bundle=need(rules.assemble, of="trial"),
        expected=need(recorded),
        environment=need(older_compiler),
    output:
        f"build/check_genie/{FOR_CHIP}.json",
    log:
        f"logs/check_genie/{FOR_CHIP}.log",
    benchmark:
        f"logs/check_genie/{FOR_CHIP}.tsv"
    resources:
        mem_mb=memory(800, bundle=2),
    params:
        settings(
            "max_kl=entry.validation.max_emulator_kl shipped=ships_unshared",
            kind="check",
        ),
    shell:
        step("validate.emulator_level:check_genie")


rule check_first_layers:
    """Run the first layers on Qualcomm's emulator."""
    input:
        graphs=need(rules.write_graphs),
        checkpoint=need(checkpoint_of),
        tokenizer=need(rules.tokenizer),
        environment=need(environment),
    output:
        f"build/check_first_layers/{COMPILED}.json",
    log:
        f"logs/check_first_layers/{COMPILED}.log",
    benchmark:
        f"logs/check_first_layers/{COMPILED}.tsv"
    resources:
        mem_mb=memory(700, graphs=8, largest="*.data"),
    params:
        settings("checkpoint chip min_sqnr_db=entry.validation.min_emulator_sqnr_db", kind="check"),
    shell:
        step("validate.parts:emulate_sample")


rule check_board:
    """Run the compiled model on Qualcomm's emulator."""
    input:
        bundle=need(bundle, of="trial"),
        recorded=need(recorded),
        environment=need(environment),
        folder=need(model_folder),
        samples=need(made_samples),
    output:
        f"build/check_board/{BOARD}.json",
    log:
        f"logs/check_board/{BOARD}.log",
    benchmark:
        f"logs/check_board/{BOARD}.tsv"
    resources:
        mem_mb=memory(800, bundle=4, folder=8),
    params:
        settings(
            "folder file evaluating explaining settings=emulator_settings shipped=ships_unshared",
            kind="check",
        ),
    shell:
        step("boards.emulate:check")


rule estimate_speed:
    """Estimate the speed from Qualcomm's published figures."""
    input:
        checkpoint=need(checkpoint_of),
        bundle=need(bundle),
    output:
        f"build/estimate_speed/{NAMED}.json",
    log:
        f"logs/estimate_speed/{NAMED}.log",
    localrule: True
    params:
        settings("checkpoint"),
    shell:
        step("report.speed:write_speed")


rule summarize:
    """Gather all results under one verdict."""
    input:
        bundle=need(bundle),
        results=need(checks),
        speed=need(speed_estimate),
    output:
        f"build/summarize/{NAMED}.json",
    log:
        f"logs/summarize/{NAMED}.log",
    localrule: True
    params:
        settings("skipped entry.validation.require", kind="check"),
    shell:
        step("bundle.results:summarize")


rule page:
    """Draw the report."""
    input:
        summary=need(rules.summarize),
        bundle=need(bundle),
        layers=need(lambda plan: rules.quantize if plan.source == "local" else None),
        media=need(media),
    output:
        f"build/page/{NAMED}.html",
    log:
        f"logs/page/{NAMED}.log",
    localrule: True
    params:
        settings("transports emulators"),
    shell:
        step("report.page:write_page")
