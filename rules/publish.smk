# Staged work -> the places where users look: reports/, assets/, twins/, kits/ and dist/.
#
# Each copy is swapped into place, so that the last good one is never absent. The output is a
# receipt, and {edition} moves on when the copy no longer matches it.


def staged(plan):
    """Choose the rule whose result is copied to the target."""
    if plan.target == "dist/SHA256SUMS":
        return rules.checksums
    if plan.target.startswith("twins/") and plan.is_encoder:
        return rules.encoder_twin
    if plan.target.startswith("twins/") and plan.source == "speech":
        return rules.speech_twin
    if plan.target.startswith("twins/") and plan.has_tower:
        return rules.vision_twin
    if plan.target == f"dist/{plan.name}.tar.sig":
        return rules.sign
    if plan.target.startswith("twins/"):
        return rules.twin_sampling if plan.has_own_sampling else rules.twin
    by_folder = {"assets": bundle, "kits": rules.kit, "dist": rules.archive}
    return by_folder[plan.target.partition("/")[0]]


def prerequisites(plan):
    """Choose the rules that must succeed before the copy is made."""
    if plan.target == "dist/SHA256SUMS":
        return [archived(member) for member in plan.members]
    if plan.target == f"dist/{plan.name}.tar.sig":
        return (rules.publish, plan.for_target(f"dist/{plan.name}.tar"))
    if plan.target.startswith("dist/"):
        return published(plan)
    return rules.gate if plan.target.startswith("assets/") else None


def reported(plan):
    """List the rules whose results are published as `plan.reports`, in that order."""
    whole = [rules.summarize, rules.page, (rules.check_device, plan.for_each_device)]
    return rules.check_device if plan.device else whole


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
        settings("name reports", sealed=False, kind="gate"),
    shell:
        step("bundle.publish:gate")


rule publish:
    """Publish the result."""
    input:
        source=need(staged),
        after=need(prerequisites),
    output:
        f"build/publish/{NAMED}@{{edition}}.json",
    log:
        f"logs/publish/{NAMED}@{{edition}}.log",
    localrule: True
    params:
        settings("target", sealed=False, kind="copy"),
    shell:
        step("bundle.publish:publish")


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
        step("bundle.archive:write_archive")


rule sign:
    """Sign the archive."""
    input:
        archive=need(rules.archive),
    output:
        f"build/sign/{NAMED}.sig",
    log:
        f"logs/sign/{NAMED}.log",
    localrule: True  # so that the key stays on this host
    params:
        settings("key=signing_key"),
    shell:
        step("bundle.signing:sign")


rule checksums:
    """List the SHA-256 of each archive of the release."""
    input:
        archives=need(rules.archive, of="members"),
    output:
        f"build/checksums/{NAMED}.txt",
    log:
        f"logs/checksums/{NAMED}.log",
    params:
        settings("names=member_names"),
    shell:
        step("bundle.archive:write_checksums")
