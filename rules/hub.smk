# An AI Hub export, a published archive or the user's own files -> context binaries.
# It needs an AI Hub token (export, adopt), the network (download), or a folder or zip.
#
# Snakemake deletes a rule's output before it runs. So where a result costs hours, the output is
# only receipt.json. The result lies beside it in kept/, and if that is there the step returns at
# once. A rule that takes the receipt is handed kept/.

REQUESTED = "{model}-{chip}-ctx{context_length}-{key}"


def delivery(plan):
    """Choose the rule that delivers binaries from elsewhere. The user's own need none."""
    if plan.source == "hub_export":
        return rules.adopt if plan.job_ids else rules.export
    return rules.download if plan.source == "hub_prebuilt" else None


rule export:
    """Export on AI Hub, or resume the jobs that were submitted before."""
    input:
        environment=tool(environment),
    output:
        f"build/export/{REQUESTED}/receipt.json",
    log:
        f"logs/export/{REQUESTED}.log",
    benchmark:
        f"logs/export/{REQUESTED}.tsv"
    resources:
        mem_mb=memory("export_mb"),
    params:
        settings(
            "request",
            unkeyed="waived=entry.waive",
            code=False,
            precondition=require_ai_hub,
            earlier=locate_earlier_export,
            check_inputs=True,
        ),
    shell:
        step("hub.export:export")


rule adopt:
    """Download the results of the AI Hub jobs that the entry names."""
    output:
        f"build/adopt/{MODEL}/receipt.json",
    log:
        f"logs/adopt/{MODEL}.log",
    localrule: True
    params:
        settings(
            "job_ids",
            code=False,
            precondition=require_ai_hub,
            earlier=locate_earlier_export,
            check_inputs=True,
        ),
    shell:
        step("hub.export:adopt")


rule download:
    """Download the binaries that Qualcomm publishes."""
    input:
        environment=tool(environment),
    output:
        f"build/download/{FOR_CHIP}/receipt.json",
    log:
        f"logs/download/{FOR_CHIP}.log",
    benchmark:
        f"logs/download/{FOR_CHIP}.tsv"
    localrule: True
    params:
        settings("asset", code=False, precondition=hold_to_checksum, check_inputs=True),
    shell:
        step("hub.prebuilt:fetch")


rule collect:
    """Find the context binaries, whatever their names and number."""
    input:
        source=need(delivery),
    output:
        directory(f"build/collect/{FOR_CHIP}"),
    log:
        f"logs/collect/{FOR_CHIP}.log",
    params:
        settings("member source=delivery"),
    shell:
        step("hub.collect:collect")


rule model_files:
    """Take the config and tokenizer files that came with the binaries."""
    input:
        source=need(delivery),
    output:
        directory(f"build/model_files/{MODEL}"),
    log:
        f"logs/model_files/{MODEL}.log",
    params:
        settings("member source=beside"),
    shell:
        step("hub.collect:model_files")


rule match_checkpoint:
    """Compare the checkpoint with the settings that came with the binaries."""
    input:
        source=need(delivery),
        checkpoint=need(checkpoint_of),
    output:
        f"build/match_checkpoint/{MODEL}.json",
    log:
        f"logs/match_checkpoint/{MODEL}.log",
    params:
        settings("member checkpoint source=beside"),
    shell:
        step("llm.checkpoint_match:match_checkpoint")
