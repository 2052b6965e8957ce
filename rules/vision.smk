# A vision-language checkpoint -> its tower's binaries, and all that pictures add to the decoder's
# calibration, bundle, twin and checks. local.smk builds the decoder.


def with_tower(rule):
    """Return a choice of `rule` for vision-language models, and of none for any other."""
    return lambda plan: rule if plan.has_tower else None


rule picture_calibration:
    """Answer the calibration chats that have pictures, with the float model."""
    input:
        checkpoint=need(checkpoint_of),
        tokenizer=need(rules.tokenizer),
        photographs=need(rules.environment, of="for_calibration_photographs"),
    output:
        directory(f"build/picture_calibration/{MODEL}"),
    log:
        f"logs/picture_calibration/{MODEL}.log",
    benchmark:
        f"logs/picture_calibration/{MODEL}.tsv"
    priority: 2  # both the tower and the decoder wait for it
    resources:
        mem_mb=memory(1500, checkpoint=0.5),
    params:
        settings(
            "checkpoint source=picture_calibration context_length entry.image_tiles",
            check_inputs=True,
        ),
    shell:
        step("vision.float_answers:write_calibration")


rule tower_graphs:
    """Calibrate and quantise the tower, a layer at a time."""
    input:
        checkpoint=need(checkpoint_of),
        chats=need(rules.picture_calibration),
    output:
        directory(f"build/tower_graphs/{MODEL}"),
    log:
        f"logs/tower_graphs/{MODEL}.log",
    benchmark:
        f"logs/tower_graphs/{MODEL}.tsv"
    threads: 4
    resources:
        mem_mb=memory(1500),
    params:
        settings("checkpoint entry.image_tiles entry.layers_per_part"),
    shell:
        step("vision.graphs:write_graphs")


rule compile_tower:
    """Compile the tower's graphs for the NPU."""
    input:
        graphs=need(rules.tower_graphs),
        environment=need(environment),
    output:
        directory(f"build/compile_tower/{FOR_CHIP}"),
    log:
        f"logs/compile_tower/{FOR_CHIP}.log",
    benchmark:
        f"logs/compile_tower/{FOR_CHIP}.tsv"
    priority: 1
    resources:
        mem_mb=memory(1500, graphs=12, largest="*.data"),
    params:
        settings("chip"),
    shell:
        step("graphs.chains:compile_chains")


rule wrap_tower:
    """Wrap the tower's binaries, and gather the bundle's files for pictures."""
    input:
        binaries=need(rules.compile_tower),
        graphs=need(rules.tower_graphs),
        decoder_graphs=need(lambda plan: rules.write_graphs),
        checkpoint=need(checkpoint_of),
        tokenizer=need(rules.tokenizer),
    output:
        directory(f"build/wrap_tower/{FOR_CHIP}"),
    log:
        f"logs/wrap_tower/{FOR_CHIP}.log",
    params:
        settings("checkpoint context_length entry.image_tiles runtime"),
    shell:
        step("vision.folder:write_bundle_files")


rule vision_twin:
    """Give the decoder's twin its tower."""
    input:
        twin=need(lambda plan: rules.twin_sampling if plan.has_own_sampling else rules.twin),
        graphs=need(rules.tower_graphs),
        decoder_graphs=need(lambda plan: rules.write_graphs),
        checkpoint=need(checkpoint_of),
        tokenizer=need(rules.tokenizer),
    output:
        directory(f"build/vision_twin/{MODEL}"),
    log:
        f"logs/vision_twin/{MODEL}.log",
    params:
        settings("checkpoint context_length entry.image_tiles"),
    shell:
        step("vision.folder:write_twin")


rule float_pictures:
    """Answer the evaluation chats and tasks that have pictures, with the float model."""
    input:
        checkpoint=need(checkpoint_of),
        tokenizer=need(rules.tokenizer),
        photographs=need(rules.environment, of="for_evaluation_photographs"),
    output:
        directory(f"build/float_pictures/{MODEL}"),
    log:
        f"logs/float_pictures/{MODEL}.log",
    benchmark:
        f"logs/float_pictures/{MODEL}.tsv"
    resources:
        mem_mb=memory(1500, checkpoint=0.5),
    params:
        settings(
            "checkpoint data=picture_evaluation tasks=picture_tasks context_length"
            " entry.image_tiles",
            check_inputs=True,
        ),
    shell:
        step("vision.float_answers:write_evaluation")


rule check_pictures:
    """Compare the twin's answers about pictures with the float model's."""
    input:
        twin=need(rules.vision_twin, of="trial"),
        in_float=need(rules.float_pictures),
        calibration=need(rules.picture_calibration),
    output:
        f"build/check_pictures/{MODEL}.json",
    log:
        f"logs/check_pictures/{MODEL}.log",
    benchmark:
        f"logs/check_pictures/{MODEL}.tsv"
    resources:
        mem_mb=memory(1000, twin=3),
    params:
        settings("limits.max_kl entry.validation.max_task_drop", kind="check"),
    shell:
        step("vision.twin_level:check")


rule record_picture:
    """Record the twin's results on a picture, for the emulator and devices to match."""
    input:
        twin=need(rules.vision_twin, of="trial"),
        in_float=need(rules.float_pictures),
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/record_picture/{MODEL}"),
    log:
        f"logs/record_picture/{MODEL}.log",
    resources:
        mem_mb=memory(1000, twin=3),
    params:
        settings("checkpoint +tools.versions"),
    shell:
        step("vision.twin_recording:record")


rule tower_replay:
    """Record what each of the tower's graphs takes and gives."""
    input:
        binaries=need(rules.compile_tower),
        twin=need(rules.vision_twin, of="trial"),
        in_float=need(rules.float_pictures),
    output:
        directory(f"build/tower_replay/{FOR_CHIP}"),
    log:
        f"logs/tower_replay/{FOR_CHIP}.log",
    resources:
        mem_mb=memory(800, binaries=6),
    params:
        settings("min_sqnr_db=entry.validation.min_replay_sqnr_db"),
    shell:
        step("vision.twin_recording:record_replay")


rule check_tower:
    """Run the tower on Qualcomm's emulator."""
    input:
        bundle=need(lambda plan: rules.assemble, of="trial"),
        replay=need(rules.tower_replay),
    output:
        f"build/check_tower/{FOR_CHIP}.json",
    log:
        f"logs/check_tower/{FOR_CHIP}.log",
    benchmark:
        f"logs/check_tower/{FOR_CHIP}.tsv"
    resources:
        mem_mb=memory(1000, bundle=2),
    params:
        settings("minutes=entry.validation.emulator_minutes", kind="check"),
    shell:
        step("vision.twin_recording:emulate_tower")
