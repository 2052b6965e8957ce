# Staged bundle -> results from devices, and kits for devices out of reach.
# It needs a staged bundle, and recorded results to compare it with.

ON_DEVICE = "{name}-{device}-{key}"
KIT = "{name}-{kit}-{key}"
WHEELS = "{kit}-{key}"


def replay(plan):
    """Choose the rule that records each graph's cases, which need no Python on a device."""
    if plan.source in ("onnx", "litert"):
        return (
            None if plan.source == "onnx" and plan.entry.allow_cpu_fallback else rules.board_replay
        )
    return {"local": rules.record_replay, "speech": rules.speech_replay}.get(plan.source)


rule record_replay:
    """Record what each of the twin's graphs takes and gives."""
    input:
        bundle=need(bundle),
        twin=need(rules.twin),
        tower=need(with_tower(rules.tower_replay)),
    output:
        directory(f"build/record_replay/{NAMED}"),
    log:
        f"logs/record_replay/{NAMED}.log",
    resources:
        mem_mb=memory(800, twin=1.5),
    params:
        settings("min_sqnr_db=entry.validation.min_replay_sqnr_db"),
    shell:
        step("devices.graph_chain:record")


rule board_replay:
    """Choose one recorded sample for each compiled graph."""
    input:
        bundle=need(bundle),
        recorded=need(recorded),
    output:
        directory(f"build/board_replay/{NAMED}"),
    log:
        f"logs/board_replay/{NAMED}.log",
    params:
        settings(),
    shell:
        step("boards.replay_cases:write_cases")


rule check_device:
    """Run the bundle on a device."""
    input:
        bundle=need(bundle),
        recorded=need(recorded),
        replay=need(replay),
        tasks=need(tasks),
    output:
        f"build/check_device/{ON_DEVICE}.json",
    log:
        f"logs/check_device/{ON_DEVICE}.log",
    benchmark:
        f"logs/check_device/{ON_DEVICE}.tsv"
    localrule: True  # a cluster's nodes may not reach the device
    resources:
        mem_mb=memory(1000),
    params:
        settings(
            "chip packages scripts=tools.device_scripts settings=device_settings device.name"
            " device=device.connection device.performance_modes device.sdk device.brought_back"
            " +tools.runner",
            kind="check",
            precondition=require_device,
        ),
    shell:
        step("devices.check:check")


rule download_wheels:
    """Download the pinned runtime for another platform."""
    output:
        directory(f"build/download_wheels/{WHEELS}"),
    log:
        f"logs/download_wheels/{WHEELS}.log",
    localrule: True
    params:
        settings("kit.platform kit.python kit.lock", code=False),
    shell:
        step("devices.kit:download_wheels")


rule kit:
    """Put the bundle, its checks and the wheels in one folder."""
    input:
        bundle=need(bundle),
        recorded=need(recorded),
        replay=need(replay),
        tasks=need(tasks),
        wheels=need(rules.download_wheels, of="for_each_python"),
    output:
        directory(f"build/kit/{KIT}"),
    log:
        f"logs/kit/{KIT}.log",
    params:
        settings(
            "packages scripts=tools.device_scripts settings=device_settings +tools.runner"
            " kit.platform kit.pythons kit.performance_modes"
        ),
    shell:
        step("devices.kit:write_kit")
