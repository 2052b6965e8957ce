# What comes from elsewhere: Python environments, checkpoints and their tokenizer files.
#
# Needs   the package index and Hugging Face, or their caches
# Leaves  build/environment/, build/fetch/, build/tokenizer/

ENVIRONMENT = "{environment}-{key}"


def environment(entry):
    return rules.environment if entry.environment else None


def fetched(entry):
    return rules.fetch if entry.repository else None


def checkpoint_of(entry):
    """From Hugging Face; or the user's folder, which no rule makes; or what came with binaries."""
    return fetched(entry) or (None if entry.checkpoint else rules.model_files)


rule environment:
    """Install the locked packages of another tool."""
    output:
        directory(f"build/environment/{ENVIRONMENT}"),
    log:
        f"logs/environment/{ENVIRONMENT}.log",
    localrule: True
    params:
        call=call("fetch.environments:create", "lock", also=["interpreter"], code=False),
    shell:
        STEP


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
        call=call(
            "fetch.huggingface:fetch",
            "repository",
            "commit",
            "weights",
            file="remote_file",
            code=False,
            before=before.refuse_unsupported,
        ),
    shell:
        STEP


rule tokenizer:
    """Write the tokenizer files, and choose the EOS and pad ids."""
    input:
        checkpoint=need(checkpoint_of),
    output:
        directory(f"build/tokenizer/{MODEL}"),
    log:
        f"logs/tokenizer/{MODEL}.log",
    params:
        call=call("genai.tokenizer_files:write", "checkpoint"),
    shell:
        STEP + "--checkpoint {input.checkpoint:q}"
