# An AI Hub export, a published archive or the user's own files -> context binaries.
#
# Needs   an AI Hub token (export, adopt), the network (download), or a folder or zip
# Leaves  build/collect/, a folder of context binaries, and journals/*.json
#
# Snakemake deletes a rule's output before it runs. So where a result costs hours, the output is
# only receipt.json. The result lies beside it in kept/, and if that is there the step returns at
# once. A rule that takes the receipt is handed kept/.

REQUESTED = "{model}-{chip}-ctx{context_length}-{key}"


def delivery(entry):
    """Where binaries come from that are not compiled here. The user's own need no rule."""
    if entry.source == "hub_export":
        return rules.adopt if entry.hub_jobs else rules.export
    return rules.download if entry.source == "hub_prebuilt" else None


rule export:
    """Export on AI Hub, or take up the jobs that were submitted before."""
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
        call=call(
            "hub.export:export",
            "request",
            unkeyed={"waived": "waive"},
            code=False,
            before=before.require_ai_hub,
        ),
    shell:
        STEP + "--environment {input.environment:q}"


rule adopt:
    """Download the results of the AI Hub jobs that the entry names."""
    output:
        f"build/adopt/{MODEL}/receipt.json",
    log:
        f"logs/adopt/{MODEL}.log",
    benchmark:
        f"logs/adopt/{MODEL}.tsv"
    localrule: True
    params:
        call=call("hub.export:adopt", "job_ids", code=False, before=before.require_ai_hub),
    shell:
        STEP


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
        call=call("hub.prebuilt:fetch", "asset", code=False, before=before.hold_to_checksum),
    shell:
        STEP + "--environment {input.environment:q}"


rule collect:
    """Find the context binaries, whatever their names and number."""
    input:
        source=need(delivery),
    output:
        directory(f"build/collect/{FOR_CHIP}"),
    log:
        f"logs/collect/{FOR_CHIP}.log",
    params:
        call=call("hub.collect:collect", "member", "borrowed", source="delivery"),
    shell:
        STEP + "--source {input.source:q}"


rule model_files:
    """Take the config and tokenizer files that came with the binaries."""
    input:
        source=need(delivery),
    output:
        directory(f"build/model_files/{MODEL}"),
    log:
        f"logs/model_files/{MODEL}.log",
    params:
        call=call("hub.collect:model_files", "member", source="beside"),
    shell:
        STEP + "--source {input.source:q}"
