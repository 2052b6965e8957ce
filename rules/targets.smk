# The targets that users name.
#
# Needs   the receipts of rules/publish.smk, which does the work
# Leaves  nothing of its own
#
# Snakemake deletes a rule's `output` before the job runs and again when it fails, which would take
# the last good bundle away. So these rules have no command and claim their path as `log`: it can
# then be asked for like any file, and Snakemake never touches it. It looks no further back than a
# target's own inputs for missing files, so each lists all whose loss must be made good.


def checked(entry):
    return [delivery(entry), rules.gate]


def published(entry):
    return [checked(entry), rules.publish]


def archived(entry):
    return [published(entry), rules.publish_archive]


def twin_of(entry):
    if entry.source != "local":
        raise entry.refusal("it has no twin; only `source: local` makes one.")
    return rules.publish_twin


def report_of(entry, report):
    device = entry.device_of(report)
    return [delivery(entry), (rules.gate_device, device)] if device else checked(entry)


def kit_of(entry, platform):
    return [delivery(entry), (rules.publish_kit, entry.kit(platform))]


def everything(entry):
    return [
        archived(entry),
        entry.source == "local" and rules.publish_twin,
        [(rules.gate_device, entry.on(device)) for device in flow.config.devices],
        [kit_of(entry, platform) for platform in entry.kit_locks],
    ]


flow.everything, flow.released = everything, rules.publish_checksums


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
    wildcard_constraints:
        name=NAME_PATTERN,


rule twins:
    """A local model's pipeline for any CPU."""
    input:
        flow.target("twins/{name}", twin_of),
    log:
        "twins/{name}",
    wildcard_constraints:
        name=NAME_PATTERN,


rule reports:
    """validation.json, report.html or devices/<device>.json."""
    input:
        flow.target("reports/{name}/{report}", report_of),
    log:
        "reports/{name}/{report}",
    wildcard_constraints:
        name=NAME_PATTERN,


rule kits:
    """A check to carry to a device."""
    input:
        flow.target("kits/{name}-{platform}", kit_of),
    log:
        "kits/{name}-{platform}",
    wildcard_constraints:
        name=NAME_PATTERN,
        platform=r"\w+",


rule dist:
    """A bundle as a release archive."""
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
        flow.print_inventory()
