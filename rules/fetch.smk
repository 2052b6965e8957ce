# What comes from elsewhere: Python environments, checkpoints and their tokenizer files.
# It needs the package index and Hugging Face, or their caches.

ENVIRONMENT = "{environment}-{key}"


def environment(plan):
    """Choose the rule that installs the plan's tools, if it has any of its own."""
    return rules.environment if plan.environment else None


def fetched(plan):
    """Choose the rule that downloads the model, if that is on Hugging Face."""
    return rules.fetch if plan.remote else None


def base_of(plan):
    """Choose the rule that gives the checkpoint. The user's own folder needs none."""
    if plan.remote:
        return rules.fetch
    return None if plan.checkpoint else rules.model_files


def checkpoint_of(plan):
    """Choose the rule that gives the checkpoint together with its adapter."""
    return rules.adapt if plan.adapter or plan.adapter_origin else base_of(plan)


rule environment:
    """Install the locked packages of another tool."""
    output:
        directory(f"build/environment/{ENVIRONMENT}"),
    log:
        f"logs/environment/{ENVIRONMENT}.log",
    localrule: True
    params:
        settings("lock +tools.interpreter", code=False, sealed=False, check_inputs=True),
    shell:
        step("fetch.environments:create")


rule fetch:
    """Download the model from Hugging Face."""
    output:
        directory(f"build/fetch/{MODEL}"),
    log:
        f"logs/fetch/{MODEL}.log",
    benchmark:
        f"logs/fetch/{MODEL}.tsv"
    localrule: True
    params:
        settings(
            "remote.repository commit remote.weights remote.file remote.adapter"
            " remote.further_files +checkpoint_files",
            code=False,
            check_inputs=lambda plan: plan.remote.weights,
        ),
    shell:
        step("fetch.huggingface:fetch")


rule adapt:
    """Set the adapters beside the model's weights."""
    input:
        checkpoint=need(fetched),
        adapter=need(rules.fetch, of="for_adapter"),
        later_downloads=need(rules.fetch, of="for_later_adapters"),
    output:
        directory(f"build/adapt/{MODEL}"),
    log:
        f"logs/adapt/{MODEL}.log",
    params:
        settings("checkpoint adapter later_adapters=later_adapter_folders"),
    shell:
        step("models.adapted:adapt")


rule tokenizer:
    """Write the tokenizer files, and choose the EOS and pad ids."""
    input:
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/tokenizer/{MODEL}"),
    log:
        f"logs/tokenizer/{MODEL}.log",
    params:
        settings("checkpoint"),
    shell:
        step("text.tokenizer_files:write")


rule bundle_tokenizer:
    """Reword the tokenizer files where GenAI would misread them."""
    input:
        tokenizer=need(rules.tokenizer),
    output:
        directory(f"build/bundle_tokenizer/{MODEL}"),
    log:
        f"logs/bundle_tokenizer/{MODEL}.log",
    priority: 2  # it finds a template that GenAI cannot render before any slow step starts
    params:
        settings("source"),
    shell:
        step("runtimes.genai.tokenizer_files:adapt_for_genai")
