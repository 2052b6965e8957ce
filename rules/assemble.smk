# Context binaries of any source -> a staged bundle for ONNX Runtime GenAI, Genie and GenieX.
# It needs a folder of context binaries, the checkpoint's config and its tokenizer files.


def binaries(plan):
    """Choose the rule that gives the binaries. The sources of language models meet here."""
    return rules.gather if plan.source == "local" else rules.collect


def for_genai(plan):
    """List the rules that write GenAI's files, if the bundle is for it."""
    return [rules.wrap, rules.cpu_stages, rules.genai_config] if "genai" in plan.runtimes else None


def for_genie(plan):
    """Choose the rule that writes Genie's files, if the bundle is for it."""
    return rules.genie_config if "genie" in plan.runtimes else None


def for_geniex(plan):
    """Choose the rule that writes GenieX's file, if the bundle is for it."""
    return rules.geniex_metadata if "geniex" in plan.runtimes else None


def older_compiler(plan):
    """Choose the rule that installs a local build's compiler, if that is an older release."""
    return environment if plan.source == "local" else None


def matched(plan):
    """Choose the rule that compares delivered binaries with a checkpoint from elsewhere."""
    is_from_elsewhere = plan.source != "local" and (plan.remote or plan.checkpoint)
    return rules.match_checkpoint if is_from_elsewhere else None


rule inspect:
    """Read the metadata of the context binaries."""
    input:
        binaries=need(binaries),
    output:
        directory(f"build/inspect/{FOR_CHIP}"),
    log:
        f"logs/inspect/{FOR_CHIP}.log",
    params:
        settings("tools.utility"),
    shell:
        step("qnn.inspect:inspect_all")


rule layout:
    """Order the graphs into a pipeline, and check that they fit together."""
    input:
        metadata=need(rules.inspect),
        checkpoint=need(checkpoint_of),
        after=need(matched),
    output:
        f"build/layout/{FOR_CHIP}.json",
    log:
        f"logs/layout/{FOR_CHIP}.log",
    params:
        settings("checkpoint context_length=chosen_context"),
    shell:
        step("llm.consistency:write_layout")


rule wrap:
    """Wrap each graph in an ONNX model that also updates the KV cache."""
    input:
        layout=need(rules.layout),
    output:
        directory(f"build/wrap/{FOR_CHIP}"),
    log:
        f"logs/wrap/{FOR_CHIP}.log",
    params:
        settings(),
    shell:
        step("runtimes.genai.wrappers:write_wrappers")


rule cpu_stages:
    """Write the stages that run on the CPU."""
    input:
        layout=need(rules.layout),
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/cpu_stages/{FOR_CHIP}"),
    log:
        f"logs/cpu_stages/{FOR_CHIP}.log",
    priority: 1  # genai_config waits for it
    params:
        settings("checkpoint"),
    shell:
        step("runtimes.genai.stages:write_stages")


rule genai_config:
    """Write genai_config.json."""
    input:
        layout=need(rules.layout),
        tokenizer=need(rules.bundle_tokenizer),
        stages=need(rules.cpu_stages),
    output:
        f"build/genai_config/{FOR_CHIP}.json",
    log:
        f"logs/genai_config/{FOR_CHIP}.log",
    params:
        settings("runtime"),
    shell:
        step("runtimes.genai.genai_config:write_config")


rule twin_sampling:
    """Give the twin the entry's sampling settings."""
    input:
        twin=need(rules.twin),
        tokenizer=need(rules.bundle_tokenizer),
    output:
        directory(f"build/twin_sampling/{SHAPED}"),
    log:
        f"logs/twin_sampling/{SHAPED}.log",
    params:
        settings("runtime"),
    shell:
        step("runtimes.genai.twin:write_sampling_twin")


rule genie_config:
    """Write genie_config.json, if Genie can run the binaries."""
    input:
        metadata=need(rules.inspect),
        layout=need(rules.layout),
        tokenizer=need(rules.bundle_tokenizer),
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/genie_config/{FOR_CHIP}"),
    log:
        f"logs/genie_config/{FOR_CHIP}.log",
    params:
        settings("checkpoint chip runtime source required=needs_genie"),
    shell:
        step("runtimes.genie.genie_config:write_config")


rule geniex_metadata:
    """Write metadata.json, if GenieX can run the binaries."""
    input:
        binaries=need(binaries),
        metadata=need(rules.inspect),
        layout=need(rules.layout),
        genie=need(rules.genie_config),
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/geniex_metadata/{FOR_CHIP}"),
    log:
        f"logs/geniex_metadata/{FOR_CHIP}.log",
    params:
        settings("checkpoint source required=needs_geniex"),
    shell:
        step("runtimes.geniex.metadata:write_metadata")


rule assemble:
    """Assemble the bundle, with its model card and manifest."""
    input:
        binaries=need(binaries),
        metadata=need(rules.inspect),
        layout=need(rules.layout),
        genai=need(for_genai),
        genie=need(for_genie),
        vision=need(with_tower(rules.wrap_tower)),
        geniex=need(for_geniex),
        environment=need(older_compiler),
        tokenizer=need(rules.bundle_tokenizer),
        checkpoint=need(base_of, of="with_notices"),
    output:
        directory(f"build/assemble/{NAMED}"),
    log:
        f"logs/assemble/{NAMED}.log",
    params:
        settings(
            "with_notices.checkpoint chip settings name=title source=provenance +tools.versions"
        ),
    shell:
        step("runtimes.assemble:assemble")
