# Staged work -> the places where users look: reports/, assets/, twins/, kits/ and dist/.
#
# Needs   a staged file or folder and, for bundles, a passed gate
# Leaves  the copy that `target` names, swapped into place so that the last good one is never
#         absent. The output is a receipt, and {edition} moves on when the copy no longer matches it


rule gate:
    """Publish the report, and stop if a check failed."""
    input:
        summary=need(rules.summarize),
        page=need(rules.page),
        results=need(rules.check_device, of="on_devices"),
    output:
        f"build/gate/{NAMED}@{{edition}}.json",
    log:
        f"logs/gate/{NAMED}@{{edition}}.log",
    localrule: True
    params:
        call=call("bundle.publish:gate", "devices", to="reports/{name}"),
    shell:
        STEP + "--summary {input.summary:q} --page {input.page:q} " "--results {input.results:q}"


rule gate_device:
    """Publish one device's result, and stop if it failed."""
    input:
        result=need(rules.check_device),
    output:
        f"build/gate_device/{ON_DEVICE}@{{edition}}.json",
    log:
        f"logs/gate_device/{ON_DEVICE}@{{edition}}.log",
    localrule: True
    params:
        call=call("bundle.publish:gate_device", target="reports/{name}/devices/{device}.json"),
    shell:
        STEP + "--result {input.result:q}"


rule publish:
    """Publish the bundle."""
    input:
        source=need(bundle),
        passed=need(rules.gate),
    output:
        f"build/publish/{NAMED}@{{edition}}.json",
    log:
        f"logs/publish/{NAMED}@{{edition}}.log",
    localrule: True
    params:
        call=call("bundle.publish:publish", target="assets/{name}"),
    shell:
        STEP + "--source {input.source:q}"


rule publish_twin:
    """Publish the twin."""
    input:
        source=need(rules.twin),
    output:
        f"build/publish_twin/{NAMED}@{{edition}}.json",
    log:
        f"logs/publish_twin/{NAMED}@{{edition}}.log",
    localrule: True
    params:
        call=call("bundle.publish:publish", target="twins/{name}"),
    shell:
        STEP + "--source {input.source:q}"


rule publish_kit:
    """Publish the kit."""
    input:
        source=need(rules.kit),
    output:
        f"build/publish_kit/{KIT}@{{edition}}.json",
    log:
        f"logs/publish_kit/{KIT}@{{edition}}.log",
    localrule: True
    params:
        call=call("bundle.publish:publish", target="kits/{name}-{platform}"),
    shell:
        STEP + "--source {input.source:q}"


rule archive:
    """Pack the bundle into a tar file."""
    input:
        bundle=need(bundle),
    output:
        f"build/archive/{NAMED}.tar",
    log:
        f"logs/archive/{NAMED}.log",
    params:
        call=call("bundle.archive:write_archive", "name"),
    shell:
        STEP + "--bundle {input.bundle:q}"


rule publish_archive:
    """Publish the archive."""
    input:
        source=need(rules.archive),
        published=need(rules.publish),
    output:
        f"build/publish_archive/{NAMED}@{{edition}}.json",
    log:
        f"logs/publish_archive/{NAMED}@{{edition}}.log",
    localrule: True
    params:
        call=call("bundle.publish:publish", target="dist/{name}.tar"),
    shell:
        STEP + "--source {input.source:q}"


rule checksums:
    """List the SHA-256 of each archive of the release."""
    input:
        archives=need(rules.archive, of="members"),
    output:
        f"build/checksums/{NAMED}.txt",
    log:
        f"logs/checksums/{NAMED}.log",
    params:
        call=call("bundle.archive:write_checksums", "names"),
    shell:
        STEP + "--archives {input.archives:q}"


rule publish_checksums:
    """Publish the checksums."""
    input:
        source=need(rules.checksums),
        published=need(rules.publish_archive, of="members"),
    output:
        f"build/publish_checksums/{NAMED}@{{edition}}.json",
    log:
        f"logs/publish_checksums/{NAMED}@{{edition}}.log",
    localrule: True
    params:
        call=call("bundle.publish:publish", target="dist/SHA256SUMS"),
    shell:
        STEP + "--source {input.source:q}"
