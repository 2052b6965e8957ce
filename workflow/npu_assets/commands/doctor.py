"""Check that this host, and the named entries, are ready to build.

It checks the host's system, memory and disk, and compiles a test graph. For an entry it checks the
model, the tokenizer, the samples and what an export needs, as a build does before any large
download. It does not reach devices. With no name, what the first AI Hub export lacks is shown as
warnings.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.config.entry import Entry
from npu_assets.config.hub import HubExportEntry
from npu_assets.config.load import load_config
from npu_assets.config.settings import Config, Variant
from npu_assets.flow.input_checks import check_inputs
from npu_assets.flow.launch import add_configfile_option
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import make_plan
from npu_assets.hub import preflight
from npu_assets.validate.host_readiness import Finding, assess, observe, try_compiler


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the entries to check besides the host."""
    parser.add_argument("names", nargs="*", metavar="NAME", help="entries to check as well")
    add_configfile_option(parser)


def _find_problems(config: Config, variant: Variant[Entry]) -> list[str]:
    try:
        plan = make_plan(variant, Pinboard(config, recording=False, online=True))
        plan.reconcile_lock()
        if problems := preflight.find_problems(variant, config.qnn_sdk_root):
            return problems
        check_inputs(plan)
    except BuildError as error:
        return [str(error)]
    return []


def _check_entries(names: Sequence[str], configfiles: Sequence[Path]) -> Iterator[Finding]:
    try:
        config = load_config(configfiles)
        variants = [variant for name in names for variant in config.select(name)]
    except BuildError as error:
        yield Finding("problem", "config", str(error))
        return
    yield Finding("ok", "config", f"{len(config.models)} entries")
    for variant in variants:
        problems = _find_problems(config, variant)
        for problem in problems:
            yield Finding("problem", variant.name, problem.removeprefix(f"{variant.entry_name}: "))
        if not problems:
            yield Finding("ok", variant.name, "ready")
        elif isinstance(variant.entry, HubExportEntry):
            yield Finding("warning", variant.name, preflight.WITHOUT_AI_HUB)
    if not names:
        yield from _check_first_export(config)


def _check_first_export(config: Config) -> Iterator[Finding]:
    """An export that nobody asked for does not make the host unfit. One stands for them all."""
    exports = [v for v in config.variants.values() if isinstance(v.entry, HubExportEntry)]
    for variant in exports[:1]:
        topic = f"only for {variant.name}"
        yield from (
            Finding("warning", topic, problem) for problem in preflight.find_problems(variant)
        )


def run(args: argparse.Namespace) -> int:
    """Print a line for each finding, and return 1 if any is a problem."""
    findings = [*assess(observe(Path.cwd())), try_compiler()]
    findings += _check_entries(args.names, args.configfile)
    for finding in findings:
        print(f"{finding.status:9}{finding.topic}: {finding.detail}")
    return 1 if any(finding.status == "problem" for finding in findings) else 0
