# Staged work -> the places where users look: reports/, assets/, twins/, kits/ and dist/.
#
# Each copy is swapped into place, so that the last good one is never absent. The output is a
# receipt, and {edition} moves on when the copy no longer matches it.


def staged(entry):
    """What `entry.to(target)` has copied to that target, then what must succeed before."""
    if entry.target == "dist/SHA256SUMS":
        return [rules.checksums, list(map(archived, entry.members))]
    if entry.target.startswith("dist/"):
        return [rules.archive, published(entry)]
    twin = rules.twin_sampling if entry.has_own_sampling else rules.twin
    by_folder = {"assets": [bundle, rules.gate], "twins": twin, "kits": rules.kit}
    return by_folder[entry.target.partition("/")[0]]


def reported(entry):
    whole = [rules.summarize, rules.page, (rules.check_device, entry.on_devices)]
    return rules.check_device if entry.device else whole


rule gate:
    """Publish the report, and stop if a check failed."""
    input:
        results=need(reported),
    output:
        f"build/gate/{NAMED}@{{edition}}.json",
    log:
        f"logs/gate/{NAMED}@{{edition}}.log",
    localrule: True
    params:
        settings("name reports", sealed=False),
    shell:
        STEP + "bundle.publish:gate {params:q} --results {input.results:q}"


rule publish:
    """Publish the result."""
    input:
        staged=need(staged),
    output:
        f"build/publish/{NAMED}@{{edition}}.json",
    log:
        f"logs/publish/{NAMED}@{{edition}}.log",
    localrule: True
    params:
        settings("target", sealed=False),
    shell:
        STEP + "bundle.publish:publish {params:q} --source {input.staged[0]:q}"


rule archive:
    """Pack the bundle into a tar file."""
    input:
        bundle=need(bundle),
    output:
        f"build/archive/{NAMED}.tar",
    log:
        f"logs/archive/{NAMED}.log",
    params:
        settings("name"),
    shell:
        STEP + "bundle.archive:write_archive {params:q} --bundle {input.bundle:q}"


rule checksums:
    """List the SHA-256 of each archive of the release."""
    input:
        archives=need(rules.archive, of="members"),
    output:
        f"build/checksums/{NAMED}.txt",
    log:
        f"logs/checksums/{NAMED}.log",
    params:
        settings("names"),
    shell:
        STEP + "bundle.archive:write_checksums {params:q} --archives {input.archives:q}"
