# Static ONNX model -> context binary, with the programs of the QAIRT SDK.
# It needs the SDK at qnn_sdk_root, and the float model: the SDK quantises for itself.


def qairt_model(plan):
    """Choose the rule that gives the DLC file or the model library."""
    return rules.qairt_quantize if plan.entry.qairt_route == "dlc" else rules.qairt_model_library


rule qairt_inputs:
    """Write the calibration samples as raw files."""
    input:
        prepared=need(rules.prepare_onnx, of="static"),
    output:
        directory(f"build/qairt_inputs/{PREPARED}"),
    log:
        f"logs/qairt_inputs/{PREPARED}.log",
    params:
        settings("precision calibrating"),
    shell:
        step("boards.qairt.chain:write_inputs")


rule qairt_convert:
    """Convert the model to a DLC file, or to the sources of a library."""
    input:
        prepared=need(rules.prepare_onnx, of="static"),
        inputs=need(rules.qairt_inputs),
    output:
        directory(f"build/qairt_convert/{BOARD}"),
    log:
        f"logs/qairt_convert/{BOARD}.log",
    benchmark:
        f"logs/qairt_convert/{BOARD}.tsv"
    resources:
        mem_mb=memory(2000),
    params:
        settings(
            "chip precision per_channel route=entry.qairt_route sdk=toolchain",
            unkeyed="python=entry.qairt_python",
        ),
    shell:
        step("boards.qairt.chain:convert")


rule qairt_quantize:
    """Quantise the DLC file."""
    input:
        converted=need(rules.qairt_convert),
        inputs=need(rules.qairt_inputs),
    output:
        directory(f"build/qairt_quantize/{BOARD}"),
    log:
        f"logs/qairt_quantize/{BOARD}.log",
    resources:
        mem_mb=memory(2000),
    params:
        settings("precision per_channel sdk=toolchain", unkeyed="python=entry.qairt_python"),
    shell:
        step("boards.qairt.chain:quantize")


rule qairt_model_library:
    """Compile the model library."""
    input:
        converted=need(rules.qairt_convert),
    output:
        directory(f"build/qairt_model_library/{BOARD}"),
    log:
        f"logs/qairt_model_library/{BOARD}.log",
    resources:
        mem_mb=memory(2000),
    params:
        settings("sdk=toolchain", unkeyed="python=entry.qairt_python"),
    shell:
        step("boards.qairt.chain:build_model_library")


rule qairt_context:
    """Generate the context binary."""
    input:
        model=need(qairt_model),
    output:
        directory(f"build/qairt_context/{BOARD}"),
    log:
        f"logs/qairt_context/{BOARD}.log",
    benchmark:
        f"logs/qairt_context/{BOARD}.tsv"
    resources:
        mem_mb=memory(2000),
    params:
        settings("chip sdk=toolchain", unkeyed="python=entry.qairt_python"),
    shell:
        step("boards.qairt.chain:generate_context")
