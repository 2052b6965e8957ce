# ONNX or LiteRT model -> a staged bundle, and the results that it is to match.
# It needs a model file and, to quantise it, calibration samples.

PREPARED = "{model}-{precision}-{key}"
BOARD = "{model}-{precision}-{chip}-{key}"


def model_folder(plan):
    """Choose the rule that gives the model's folder. The user's own needs none."""
    return rules.export_encoder if plan.is_encoder else fetched(plan)


def made_samples(plan):
    """Choose the rule that makes the samples, unless the user gives them as arrays."""
    return rules.encoder_samples if plan.is_encoder else None


def prepared_onnx(plan):
    """Choose the rule that gives the model to compile."""
    return rules.search_precision if plan.is_searched else rules.prepare_onnx


def compiled_onnx(plan):
    """Choose the rule of the entry's compiler."""
    if plan.shared:
        return rules.compile_lengths
    by_compiler = {"hub": rules.compile_on_hub, "qairt": rules.qairt_context}
    return by_compiler.get(plan.entry.compiler, rules.compile_onnx)


rule prepare_onnx:
    """Give the model static shapes, and quantise it."""
    input:
        folder=need(model_folder),
        samples=need(made_samples),
        masks_like=need(lambda plan: (rules.prepare_onnx, plan.masks_like)),
        ranges_like=need(prepared_onnx, of="for_longest"),
    output:
        directory(f"build/prepare_onnx/{PREPARED}"),
    log:
        f"logs/prepare_onnx/{PREPARED}.log",
    benchmark:
        f"logs/prepare_onnx/{PREPARED}.tsv"
    priority: 1  # of the steps that would find a fault of the model, it words that best
    resources:
        mem_mb=memory(800, folder=6),
    params:
        settings(
            "folder source=onnx_source precision per_channel quantized_io calibrating "
            "entry.allow_cpu_fallback"
        ),
    shell:
        step("boards.onnx.prepare:prepare")


rule search_precision:
    """Find the operators that need more than 8 bits."""
    input:
        folder=need(model_folder),
        samples=need(made_samples),
        prepared=need(rules.prepare_onnx),
        recorded=need(lambda plan: rules.record_onnx),
        environment=need(environment),
    output:
        directory(f"build/search_precision/{BOARD}"),
    log:
        f"logs/search_precision/{BOARD}.log",
    benchmark:
        f"logs/search_precision/{BOARD}.tsv"
    resources:
        mem_mb=memory(1200, folder=14),
    params:
        settings(
            "folder source=onnx_source per_channel quantized_io calibrating chip "
            "entry.allow_cpu_fallback entry.validation.emulator"
        ),
    shell:
        step("boards.onnx.search:search")


rule compile_onnx:
    """Compile the model for the NPU."""
    input:
        prepared=need(prepared_onnx),
        environment=need(environment),
    output:
        directory(f"build/compile_onnx/{BOARD}"),
    log:
        f"logs/compile_onnx/{BOARD}.log",
    benchmark:
        f"logs/compile_onnx/{BOARD}.tsv"
    resources:
        mem_mb=memory(800, prepared=12),
    params:
        settings("chip entry.allow_cpu_fallback"),
    shell:
        step("boards.onnx.compile:compile_model")


rule compile_on_hub:
    """Compile and link the model on AI Hub."""
    input:
        prepared=need(prepared_onnx),
    output:
        directory(f"build/compile_on_hub/{BOARD}"),
    log:
        f"logs/compile_on_hub/{BOARD}.log",
    benchmark:
        f"logs/compile_on_hub/{BOARD}.tsv"
    localrule: True
    params:
        settings(
            "chip options=entry.hub_options",
            unkeyed="name earlier=earlier_compiles",
            code=False,
            earlier=locate_earlier_compiles,
        ),
    shell:
        step("boards.onnx.hub_compile:compile_model")


rule assemble_onnx:
    """Wrap the binary, and assemble the ONNX bundle."""
    input:
        prepared=need(prepared_onnx),
        compiled=need(compiled_onnx),
        environment=need(environment),
        checkpoint=need(fetched),
    output:
        directory(f"build/assemble_onnx/{NAMED}"),
    log:
        f"logs/assemble_onnx/{NAMED}.log",
    resources:
        mem_mb=memory(500, compiled=4),
    params:
        settings(
            "label entry.io entry.embed provider_options +tools.versions +tools.readers",
            unkeyed="tools.sdk",
        ),
    shell:
        step("boards.onnx.assemble:assemble")


rule record_onnx:
    """Record what the source model gives on the CPU."""
    input:
        folder=need(model_folder),
        samples=need(made_samples),
    output:
        directory(f"build/record_onnx/{PREPARED}"),
    log:
        f"logs/record_onnx/{PREPARED}.log",
    resources:
        mem_mb=memory(800, folder=6),
    params:
        settings("folder source=onnx_source precision evaluating gates"),
    shell:
        step("boards.onnx.record:record")


rule prepare_litert:
    """Quantise the model, if the entry asks for that."""
    input:
        environment=need(rules.environment),
        folder=need(fetched),
    output:
        directory(f"build/prepare_litert/{PREPARED}"),
    log:
        f"logs/prepare_litert/{PREPARED}.log",
    benchmark:
        f"logs/prepare_litert/{PREPARED}.tsv"
    resources:
        mem_mb=memory(800, folder=8),
    params:
        settings("folder file precision calibrating"),
    shell:
        step("boards.litert.prepare:prepare")


rule compile_litert:
    """Compile the model with LiteRT's Qualcomm plugin."""
    input:
        environment=need(rules.environment),
        prepared=need(rules.prepare_litert),
    output:
        directory(f"build/compile_litert/{BOARD}"),
    log:
        f"logs/compile_litert/{BOARD}.log",
    benchmark:
        f"logs/compile_litert/{BOARD}.tsv"
    resources:
        mem_mb=memory(800, prepared=12),
    params:
        settings("chip entry.allow_cpu_fallback"),
    shell:
        step("boards.litert.compile:compile_model")


rule assemble_litert:
    """Extract the binaries, and assemble the LiteRT bundle."""
    input:
        environment=need(rules.environment),
        prepared=need(rules.prepare_litert),
        compiled=need(rules.compile_litert),
        checkpoint=need(fetched),
    output:
        directory(f"build/assemble_litert/{NAMED}"),
    log:
        f"logs/assemble_litert/{NAMED}.log",
    resources:
        mem_mb=memory(500, compiled=4),
    params:
        settings("label +tools.versions"),
    shell:
        step("boards.litert.assemble:assemble")


rule record_litert:
    """Record what the source model gives through XNNPACK."""
    input:
        environment=need(rules.environment),
        folder=need(fetched),
        bundle=need(rules.assemble_litert, of="trial"),
    output:
        directory(f"build/record_litert/{BOARD}"),
    log:
        f"logs/record_litert/{BOARD}.log",
    resources:
        mem_mb=memory(800, folder=8),
    params:
        settings("folder file precision evaluating gates"),
    shell:
        step("boards.litert.record:record")
