# The user's `validation.tasks` -> the float model's answers -> the twin's score.
# It needs a checkpoint, its tokenizer files and the twin.


def tasks(plan):
    """Choose what a device is asked. Only a local build has the weights to answer in float."""
    if not plan.tasks or plan.source == "speech":
        return None
    return rules.float_tasks if plan.source == "local" else rules.pose_tasks


rule pose_tasks:
    """Turn the tasks into tokens."""
    input:
        tokenizer=need(rules.tokenizer),
    output:
        f"build/pose_tasks/{MODEL}.json",
    log:
        f"logs/pose_tasks/{MODEL}.log",
    params:
        settings("tasks context_length", check_inputs=True),
    shell:
        step("validate.tasks:pose")


rule float_tasks:
    """Answer the tasks with the float model."""
    input:
        posed=need(rules.pose_tasks),
        checkpoint=need(checkpoint_of),
        tokenizer=need(rules.bundle_tokenizer),
    output:
        f"build/float_tasks/{MODEL}.json",
    log:
        f"logs/float_tasks/{MODEL}.log",
    benchmark:
        f"logs/float_tasks/{MODEL}.tsv"
    resources:
        mem_mb=memory(2000, checkpoint=0.3),
    params:
        settings("checkpoint context_length"),
    shell:
        step("validate.tasks:answer_in_float")


rule check_tasks:
    """Answer the tasks with the twin, and score both."""
    input:
        tasks=need(rules.float_tasks),
        twin=need(rules.twin),
    output:
        f"build/check_tasks/{SHAPED}.json",
    log:
        f"logs/check_tasks/{SHAPED}.log",
    benchmark:
        f"logs/check_tasks/{SHAPED}.tsv"
    threads: 4
    resources:
        mem_mb=memory(800, twin=2.3),
    params:
        settings("entry.validation.max_task_drop", kind="check"),
    shell:
        step("validate.tasks:check")
