# The targets that users name. rules/publish.smk does the work.
#
# Snakemake deletes a rule's `output` before the job runs and again when it fails, which would take
# the last good bundle away. So these rules have no command and claim their path as `log`: it can
# then be asked for like any file, and Snakemake never touches it. It looks no further back than a
# target's own inputs for missing files, so each lists all whose loss must be made good.


def published(plan):
    """List what assets/<name> needs."""
    return [delivery(plan), rules.gate, (rules.publish, plan.for_target(f"assets/{plan.name}"))]


def archived(plan):
    """List what dist/<name>.tar needs."""
    suffixes = (".tar", ".tar.sig") if plan.signing_key else (".tar",)
    copies = [plan.for_target(f"dist/{plan.name}{suffix}") for suffix in suffixes]
    return ([published, (rules.publish, copies)], plan)


def has_twin(plan):
    """Tell whether the entry has `source: local`."""
    return plan.source in ("local", "speech") or plan.is_encoder


def twin_of(plan):
    """Name what twins/<name> needs."""
    if not has_twin(plan):
        raise make_entry_error(plan.variant, "it has no twin; only `source: local` makes one.")
    return (rules.publish, plan.for_target(f"twins/{plan.name}"))


def report_of(plan, report):
    """List what one file under reports/<name>/ needs."""
    return [delivery(plan), (rules.gate, plan.for_report(report))]


def kit_of(plan, platform):
    """List what kits/<name>-<platform> needs."""
    kit = plan.for_kit(platform).for_target(f"kits/{plan.name}-{platform}")
    return [delivery(plan), (rules.publish, kit)]


def everything(plan):
    """List every target that an entry has, so that `prune` knows what to keep."""
    devices = [report_of(plan, f"devices/{name}.json") for name in flow.config.devices]
    kits = [kit_of(plan, platform) for platform in plan.kit_platforms]
    return [archived, twin_of if has_twin(plan) else None, devices, kits]


flow.everything, flow.released = everything, rules.publish


rule help:
    """List what can be built."""
    default_target: True
    localrule: True
    params:
        targets=[f"assets/{name}" for name in flow.config.variants],
    shell:
        "printf '%s\\n' 'Name a target:' {params.targets:q}"


rule assets:
    """A validated bundle."""
    input:
        flow.target("assets/{name}", published),
    log:
        "assets/{name}",


rule twins:
    """A local model's pipeline for any CPU."""
    input:
        flow.target("twins/{name}", twin_of),
    log:
        "twins/{name}",


rule reports:
    """validation.json, report.html or devices/<device>.json."""
    input:
        flow.target("reports/{name}/{report}", report_of),
    log:
        "reports/{name}/{report}",


rule kits:
    """A check to carry to a device."""
    input:
        flow.target("kits/{name}-{platform}", kit_of),
    log:
        "kits/{name}-{platform}",
    wildcard_constraints:
        platform=r"\w+",


rule dist:
    """A bundle as a release archive, with its signature if there is a `signing_key`."""
    input:
        flow.target("dist/{name}.tar", archived),
    log:
        "dist/{name}.tar",


rule release:
    """The archives of the entries under `release:`, with their checksums."""
    input:
        flow.target("dist/{name}.tar", archived, flow.config.release),
        flow.release,


rule hint:
    """Say which target was meant by an entry's name, a file in a bundle or an absolute path."""
    input:
        flow.hint,
    log:
        "{path}",
    wildcard_constraints:
        path=flow.near_misses,


rule overdue:
    """Let a rule of another workflow see that the bundle which it reads is out of date."""
    input:
        NEWER,
    output:
        touch(OVERDUE),
    localrule: True


rule inventory:
    """Tell `npu-assets prune` which results the config leads to."""
    localrule: True
    run:
        flow.print_inventory(workflow.rules)
