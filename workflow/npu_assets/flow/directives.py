"""Rules fill their directives with these functions. Only they are handed Snakemake's objects."""

import gc
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NoReturn

from npu_assets.base import files, host
from npu_assets.base.errors import BuildError, did_you_mean, explain
from npu_assets.base.resources import ROOT
from npu_assets.bundle.publish import CHECKSUMS
from npu_assets.bundle.results import has_failure
from npu_assets.config.entry import Entry
from npu_assets.config.load import load_config
from npu_assets.config.settings import Variant
from npu_assets.flow import history
from npu_assets.flow.fingerprint import Fingerprints
from npu_assets.flow.input_checks import check_inputs
from npu_assets.flow.integrity import IntegrityCheck
from npu_assets.flow.keys import InputProbe, Keys, Result
from npu_assets.flow.launch import read_diverted_files
from npu_assets.flow.pins import BUILD, Pinboard
from npu_assets.flow.plans import make_plan
from npu_assets.flow.run import Run
from npu_assets.flow.runner import RECEIPT, locate_result
from npu_assets.flow.settings import AnyPlan, Settings

OVERDUE, NEWER = f"{BUILD}/.overdue", str(ROOT)  # a file would go by its checksum

_NEAR_MISSES = r"/.*|(reports/)?[^/]+|(assets|twins|kits)/.+/.+|kits/[^/-]+|dist/.+(?<!\.tar)"
_USABLE_MEMORY = 0.85
InputFunction = Callable[[Any], list[str]]


def _format_flags(inputs: Any) -> Iterator[str]:
    """Yield `--name PATH...` for each named input that has a file, except for `after`."""
    for name, paths in inputs.items():
        if paths and name != "after":
            yield "--" + name.replace("_", "-")
            yield from [paths] if isinstance(paths, str) else paths


class Flow:
    """A flow links Snakemake's rules to the plans of the config's entries."""

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        gc.freeze()  # Snakemake's imports, which every collection and the exit would go through
        self._workflow, self._run = workflow, Run()
        self._plans: dict[str, AnyPlan] = {}
        self._checked: set[str] = set()
        is_module = not workflow.modifier.is_main_snakefile()
        launched = Path(str(workflow.main_snakefile)).resolve()
        self._is_alone = not is_module and launched.parent in (ROOT, ROOT / "workflow")
        self.near_misses = _NEAR_MISSES if self._is_alone else "(?!)"
        """What `hint` explains. Beside another workflow's rules, any path could be theirs."""
        self.everything: Any = None
        self.released: Any = None
        """All that an entry leads to, and all that a release does. rules/targets.smk sets both."""
        os.environ["PYTHONUTF8"] = "1"  # for the jobs: native libraries take paths as UTF-8
        given = workflow.config_settings
        with self._exit_on_error():
            if is_module:
                self.config = load_config(overrides=config)
                self._layers = [history.OVERRIDES]
            else:  # read the files again: Snakemake's reader lets a duplicate key win
                paths = [*read_diverted_files(), *given.configfiles]
                self.config = load_config(paths, given.config)
                self._layers = history.list_layers(paths, given.config)

    @contextmanager
    def _exit_on_error(self) -> Iterator[None]:
        """Leave with the message alone; Snakemake would wrap any `Exception` in a traceback."""
        try:
            yield
        except (BuildError, OSError) as error:
            self._run.refused = True
            raise SystemExit(f"error: {explain(error)}") from None

    @cached_property
    def _pins(self) -> Pinboard:
        """Set up when the first job is asked about; only then is it known what will run."""
        workflow = self._workflow
        acting = workflow.executor_plugin and workflow.is_main_process and not workflow.dryrun
        if acting:
            self._run.start(only_touch=workflow.touch)
            if workflow.local_exec and "mem_mb" not in workflow.global_resources:
                usable = _USABLE_MEMORY * host.memory_bytes() / 1e6
                workflow.register_resource("mem_mb", int(usable))
        return Pinboard(self.config, recording=self._run.is_building)

    @cached_property
    def _keys(self) -> Keys:
        on_new = self._prepare if self._pins.recording else None
        return Keys(Fingerprints(self._pins.stats), on_new)

    def _prepare(self, result: Result) -> None:
        self._run.terminal.results[result.key] = result
        if result.settings.kind == "check" and has_failure(Path(result.path)):
            Path(result.path).unlink(missing_ok=True)  # the host may have been at fault
        if result.settings.precondition:
            result.settings.precondition(result)

    def _check_inputs(self, plan: AnyPlan, wanted: Sequence[Result]) -> None:
        """Nothing slow starts for an entry that a few seconds would show to be faulty."""
        if not self._run.is_building or plan.name in self._checked:
            return
        seen: set[str] = set()
        for result in (each for last in wanted for each in last.walk_upstream(seen)):
            is_own = result.plan.variant is plan.variant  # or another entry has answered for it
            is_wanted = is_own and result.settings.wants_inputs_checked(result.plan)
            if is_wanted and not result.list_outputs():
                check_inputs(plan)
                self._checked.add(plan.name)
                return

    def _discard_damaged(self, wanted: Sequence[Result]) -> None:
        """Where nothing is to be made, nothing cached is read, so none of it need be hashed."""
        if self._run.is_building and not all(Path(result.path).exists() for result in wanted):
            for damaged in self._integrity.discard_damaged(wanted):
                self._prepare(damaged)

    @cached_property
    def _integrity(self) -> IntegrityCheck:
        return IntegrityCheck(self._pins.stats)

    def _find_plan(self, variant: Variant[Entry]) -> AnyPlan:
        if variant.name not in self._plans:
            self._plans[variant.name] = make_plan(variant, self._pins)
            if self._run.is_building:
                history.add_layers(variant.name, self._layers)
        return self._plans[variant.name]

    @cached_property
    def _inventory(self) -> tuple[Keys, dict[str, str]]:
        return self.take_inventory()

    def take_inventory(self) -> tuple[Keys, dict[str, str]]:
        """Return all results that the config leads to, and why any variant's may be wrong."""
        pins = Pinboard(self.config.model_copy(update={"locked": False}), recording=False)
        keys, faults, plans = Keys(Fingerprints(pins.stats)), {}, {}
        for name, variant in self.config.variants.items():
            try:
                plans[name] = make_plan(variant, pins)
                keys.find(self.everything, plans[name])
                if doubt := pins.explain_drift(variant.entry_name, plans[name].commit):
                    faults[name] = doubt
            except BuildError as error:
                faults[name] = str(error)
        with suppress(BuildError, KeyError):
            keys.find(self.released, self._plan_release(lambda variant: plans[variant.name]))
        return keys, faults

    def _find_result(self, wildcards: Any) -> Result:
        """A cluster's job starts from its own output, with no target that would name it."""
        key = wildcards.key
        if found := self._keys.results.get(key) or self._inventory[0].results.get(key):
            return found
        raise BuildError(f"No entry needs a result with the key {key} any more.")

    def need(
        self, source: Any, *, of: str | None = None, parts: Callable[[Any], Any] | None = None
    ) -> InputFunction:
        """Return an input: what `source` makes for the job's plan, or for its attribute `of`.

        `source` is a rule, or a function from the plan to rules. `parts` names their parts.
        """
        chosen = (lambda plan: (source, getattr(plan, of))) if of else source

        def paths(wildcards: Any) -> list[str]:
            if isinstance(wildcards, InputProbe):
                return wildcards.record(chosen)
            with self._exit_on_error():
                plan = self._find_result(wildcards).plan
                found = self._keys.find(chosen, plan)
                names = parts(plan) if parts else [""]
                return [result.path.format(part=name) for result in found for name in names]

        return paths

    def tool(self, source: Any) -> InputFunction:
        """Return an input that is not in the key, and that a finished result does not wait for."""

        def paths(wildcards: Any) -> list[str]:
            if isinstance(wildcards, InputProbe):
                return []
            found, receipt = self.need(source)(wildcards), Path(self._find_result(wildcards).path)
            if not locate_result(receipt).exists():
                return found
            made = receipt.stat().st_mtime if receipt.exists() else 0
            return [p for p in found if Path(p).exists() and Path(p).stat().st_mtime < made]

        return paths

    def path(self, rule: Any, plan: AnyPlan) -> str:
        """Return the path of what `rule` makes for `plan`."""
        return self._keys.find(rule, plan)[0].path

    def settings(self, names: str = "", **options: Any) -> Callable[..., list[str]]:
        """Return the param with a step's arguments: the settings as JSON, then a flag per input.

        `Settings` describes the options.
        """
        taken = Settings(names, **options)

        # Snakemake ignores changes in a param that takes `output`, so the key alone decides.
        def values(wildcards: Any, input: Any, output: Any, threads: int) -> list[str]:
            given, pinned = taken.resolve_arguments(self._find_result(wildcards).plan)
            if self._run.is_building:
                with self._exit_on_error():
                    for each in pinned:
                        each.save()
            if pinned:
                given["pinned"] = [str(each.record) for each in pinned]
            given["threads"] = threads
            if not taken.sealed:
                given["sealed"] = False
            return [json.dumps(given), *_format_flags(input)]

        vars(values)["settings"] = taken
        return values

    def memory(self, base: int | str, *, largest: str = "", **factors: float) -> Callable[..., int]:
        """Return a resource: `base` MB, plus a factor times the size of each named input.

        With `largest`, only the largest file that matches that pattern counts.
        """

        def mem_mb(wildcards: Any, input: Any) -> int:
            plan = self._find_result(wildcards).plan
            needed = float(attrgetter(base)(plan) if isinstance(base, str) else base)
            for name, factor in factors.items():
                if made := getattr(input, name):
                    found = Path(made[0]).glob(largest) if largest else files.members(Path(made[0]))
                    sizes = [0, *(member.stat().st_size for member in found)]
                else:
                    sizes = [getattr(plan, name).size]
                needed += factor * (max(sizes) if largest else sum(sizes)) / 1e6
            limit = self._workflow.global_resources.get("mem_mb")
            return int(min(needed, limit.value) if limit is not None and limit.value else needed)

        return mem_mb

    def target(
        self, pattern: str, source: Any, names: Sequence[str] | None = None
    ) -> InputFunction:
        """Return the input of the target `pattern`: what `source` makes for its entry.

        `source` is a function of the plan and of the pattern's other wildcards.
        """

        def paths(wildcards: Any) -> list[str]:
            others = dict(wildcards.items())
            with self._exit_on_error():
                found, keys = [], self._keys
                asked = [others.pop("name")] if names is None else names
                for variant in (v for name in asked for v in self.config.select(name)):
                    with self._run.report_refusal(variant.name, pattern):
                        plan = self._find_plan(variant)
                        results = keys.find(source(plan, **others), plan)
                        self._check_inputs(plan, results)
                        plan.reconcile_lock()
                        self._discard_damaged(results)
                    self._run.watch(results)
                    found += results
                if self._run.is_building:
                    self._pins.stats.save()
                target = "" if names is not None else pattern.format(**wildcards)
                if not os.path.lexists(target):
                    self._run.new_targets.add(target)
                wanted = [result.path for result in found]
                return [*wanted, *self._mark_overdue(target, wanted)]

        return paths

    def _mark_overdue(self, target: str, wanted: Sequence[str]) -> list[str]:
        """Snakemake takes a file that another rule reads for done, unless an input is newer.

        So where work is missing behind such a target, an outdated marker joins its inputs.
        """
        if self._is_alone or not os.path.lexists(target) or all(map(os.path.exists, wanted)):
            return []
        return [self._outdated_marker]

    @cached_property
    def _outdated_marker(self) -> str:
        BUILD.mkdir(exist_ok=True)
        Path(OVERDUE).touch()
        os.utime(OVERDUE, (1, 1))
        return OVERDUE

    def _plan_release(self, find_plan: Callable[[Variant[Entry]], AnyPlan]) -> AnyPlan:
        variants = {v.name: v for name in self.config.release for v in self.config.select(name)}
        if not variants:
            raise BuildError("Nothing to release. List entries under `release:` in the config.")
        members = [find_plan(variant) for variant in variants.values()]
        return replace(members[0], members=members, target=str(CHECKSUMS))

    def release(self, wildcards: Any) -> list[str]:
        """Return the paths of what is made of the entries under `release:` together."""
        with self._exit_on_error():
            found = self._keys.find(self.released, self._plan_release(self._find_plan))
            self._run.watch(found)
            self._discard_damaged(found)
            return [result.path for result in found]

    def hint(self, wildcards: Any) -> NoReturn:
        """Stop at a path that is nearly a target, with the one that was meant."""
        path = Path(wildcards.path)
        parts = Path(os.path.relpath(path)).parts
        if path.is_absolute() and parts[:1] != ("..",):
            advice = f"Name it from the working directory, as {'/'.join(parts) or '.'}."
        elif path.is_absolute():
            advice = "Targets lie in the working directory, as assets/<name>; -d sets that."
        elif len(parts) > 2:
            advice = f"Name the whole folder, {'/'.join(parts[:2])}."
        elif len(parts) > 1:
            advice = "Name reports/<name>/report.html, kits/<name>-<platform> or dist/<name>.tar."
        else:
            names = [f"assets/{name}" for name in (*self.config.models, *self.config.variants)]
            advice = did_you_mean(f"assets/{path}", names).strip() or "Name one as assets/<name>."
        self._run.refused = True
        raise SystemExit(f"error: {path} is not a target. {advice}")

    def print_inventory(self, rules: Iterable[Any]) -> None:
        """Print the key of every result that the config leads to, for `npu-assets prune`."""
        keys, faults = self._inventory
        live = list(keys.results)
        for result in keys.results.values():
            if result.settings.earlier:
                live += (path.name.rpartition("-")[2] for path in result.settings.earlier(result))
        outputs = {rule.name: "".join(rule.output[0]) if rule.output else "" for rule in rules}
        inventory = {
            "live": live,
            "faults": faults,
            "rules": list(outputs),
            "costly": [name for name, output in outputs.items() if output.endswith(RECEIPT)],
            "in_parts": [name for name, output in outputs.items() if "{part}" in output],
        }
        print(json.dumps(inventory))
