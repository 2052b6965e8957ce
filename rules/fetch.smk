# What comes from elsewhere: Python environments, checkpoints and their tokenizer files.
# It needs the package index and Hugging Face, or their caches.

ENVIRONMENT = "{environment}-{key}"


def environment(entry):
    return rules.environment if entry.environment else None


def fetched(entry):
    return rules.fetch if entry.repository else None


def base_of(entry):
    """From Hugging Face; or the user's folder, which no rule makes; or what came with binaries."""
    return fetched(entry) or (None if entry.checkpoint else rules.model_files)


def checkpoint_of(entry):
    return rules.adapt if entry.lora or entry.hub_lora else base_of(entry)


rule environment:
    """Install the locked packages of another tool."""
    output:
        directory(f"build/environment/{ENVIRONMENT}"),
    log:
        f"logs/environment/{ENVIRONMENT}.log",
    localrule: True
    params:
        settings("lock +interpreter", code=False, sealed=False, first=check_before_packages),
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
            "repository commit weights file=remote_file adapter=is_adapter +checkpoint_files",
            code=False,
            first=check_before_weights,
        ),
    shell:
        step("fetch.huggingface:fetch")


rule adapt:
    """Set the adapter beside the model's weights."""
    input:
        checkpoint=need(fetched),
        adapter=need(rules.fetch, of="hub_lora"),
    output:
        directory(f"build/adapt/{MODEL}"),
    log:
        f"logs/adapt/{MODEL}.log",
    params:
        settings("checkpoint adapter=lora"),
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
