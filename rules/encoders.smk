# An encoder's checkpoint -> the ONNX model and samples that boards.smk builds, and from that
# bundle one that answers for texts or pictures. It needs PyTorch, which a rule installs.


def encoder_checks(plan):
    """List an encoder's checks beyond those of any ONNX model."""
    is_fp16 = plan.precision == "fp16"
    is_emulated = "emulator" not in plan.skipped and (is_fp16 or len(plan.lengths) > 1)
    return [None if is_fp16 else rules.check_answers, rules.check_encoder if is_emulated else None]


rule export_encoder:
    """Export the checkpoint to ONNX."""
    input:
        checkpoint=need(fetched),
        adapter=need(rules.fetch, of="for_adapter"),
        environment=need(rules.environment, of="for_torch"),
    output:
        directory(f"build/export_encoder/{MODEL}"),
    log:
        f"logs/export_encoder/{MODEL}.log",
    benchmark:
        f"logs/export_encoder/{MODEL}.tsv"
    resources:
        mem_mb=memory(1200, checkpoint=5),
    params:
        settings(
            "checkpoint adapter task lengths local.image_size +torch_versions",
            unkeyed="python=torch_python",
            check_inputs=True,
        ),
    shell:
        step("encoders.export:export")


rule encoder_samples:
    """Turn texts or pictures into the model's inputs."""
    input:
        exported=need(rules.export_encoder),
        photographs=need(rules.environment, of="for_photographs"),
    output:
        directory(f"build/encoder_samples/{MODEL}"),
    log:
        f"logs/encoder_samples/{MODEL}.log",
    params:
        settings("calibration data=evaluation"),
    shell:
        step("encoders.samples:write_samples")


rule compile_lengths:
    """Compile all lengths into one binary, with shared weights."""
    input:
        prepared=need(lambda plan: (prepared_onnx, [*plan.for_shorter_lengths, plan])),
        environment=need(environment),
    output:
        directory(f"build/compile_lengths/{BOARD}"),
    log:
        f"logs/compile_lengths/{BOARD}.log",
    benchmark:
        f"logs/compile_lengths/{BOARD}.tsv"
    resources:
        mem_mb=memory(800, prepared=16),
    params:
        settings("chip"),
    shell:
        step("encoders.lengths:compile_lengths")


rule assemble_encoder:
    """Add the preprocessing, the labels and a program to the ONNX bundle."""
    input:
        bundle=need(rules.assemble_onnx),
        exported=need(rules.export_encoder),
        checkpoint=need(fetched),
        shorter=need(rules.prepare_onnx, of="for_shorter_lengths"),
        compiled=need(
            lambda plan: None if plan.shared else (rules.compile_onnx, plan.for_shorter_lengths)
        ),
    output:
        directory(f"build/assemble_encoder/{NAMED}"),
    log:
        f"logs/assemble_encoder/{NAMED}.log",
    params:
        settings("checkpoint=notices chip provider_options"),
    shell:
        step("encoders.bundle.assemble:assemble")


rule encoder_twin:
    """Assemble the encoder for any CPU."""
    input:
        prepared=need(prepared_onnx),
        exported=need(rules.export_encoder),
        checkpoint=need(fetched),
    output:
        directory(f"build/encoder_twin/{NAMED}"),
    log:
        f"logs/encoder_twin/{NAMED}.log",
    params:
        settings("checkpoint=notices name"),
    shell:
        step("encoders.bundle.assemble:write_twin")


rule check_answers:
    """Compare the twin's answers with the float model's."""
    input:
        exported=need(rules.export_encoder),
        twin=need(rules.encoder_twin),
        samples=need(rules.encoder_samples),
    output:
        f"build/check_answers/{PREPARED}.json",
    log:
        f"logs/check_answers/{PREPARED}.log",
    resources:
        mem_mb=memory(500, exported=4),
    params:
        settings("limits", kind="check"),
    shell:
        step("encoders.checks:check_twin")


rule check_encoder:
    """Run shorter lengths, and an fp16 model's answers, on Qualcomm's emulator."""
    input:
        exported=need(rules.export_encoder),
        bundle=need(rules.assemble_encoder, of="trial"),
        samples=need(rules.encoder_samples),
    output:
        f"build/check_encoder/{BOARD}.json",
    log:
        f"logs/check_encoder/{BOARD}.log",
    resources:
        mem_mb=memory(800, exported=4, bundle=4),
    params:
        settings("count=local.validation.samples limits gates", kind="check"),
    shell:
        step("encoders.checks:check_emulated")
