"""The functions that rules are written with. Only this module is handed Snakemake's objects."""

import gc
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
from npu_assets.flow.damage import Inspector
from npu_assets.flow.fingerprint import Fingerprints
from npu_assets.flow.keys import Asking, Keys, Result, Settings
from npu_assets.flow.launch import diverted_files
from npu_assets.flow.pins import BUILD, Pinboard
from npu_assets.flow.recipes import recipe_of
from npu_assets.flow.recipes.common import Recipe
from npu_assets.flow.run import Run
from npu_assets.flow.runner import result_of
from npu_assets.flow.upgrade import earlier_places, take_up

OVERDUE, NEWER = f"{BUILD}/.overdue", str(ROOT)  # a file would go by its checksum

_NEAR_MISSES = r"/.*|(reports/)?[^/]+|(assets|twins|kits)/.+/.+|kits/[^/-]+|dist/.+(?<!\.tar)"
_USABLE_MEMORY = 0.85
_UNSEALED = {"sealed": False}
InputFunction = Callable[[Any], list[str]]


def _format_flags(inputs: Any) -> Iterator[str]:
    """Yield `--name PATH...` for each named input that has a file, except for `after`."""
    for name, paths in inputs.items():
        if paths and name != "after":
            yield "--" + name.replace("_", "-")
            yield from [paths] if isinstance(paths, str) else paths


class Flow:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        gc.freeze()  # Snakemake's imports, which every collection and the exit would go through
        self._workflow, self._run = workflow, Run()
        self._recipes: dict[str, Recipe] = {}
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
        with self._stopping():
            if is_module:
                self.config = load_config(overrides=config)
                self._layers = [history.OVERRIDES]
            else:  # read the files again: Snakemake's reader lets a duplicate key win
                paths = [*diverted_files(), *given.configfiles]
                self.config = load_config(paths, given.config)
                self._layers = history.layers(paths, given.config)

    @contextmanager
    def _stopping(self) -> Iterator[None]:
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
        return Keys(Fingerprints(self._pins.stats), self._prepare if self._pins.recording else id)

    def _prepare(self, result: Result) -> None:
        self._run.terminal.results[result.key] = result
        take_up(result)
        if result.step.startswith(("check_", "summarize")) and has_failure(Path(result.path)):
            Path(result.path).unlink(missing_ok=True)  # the host may have been at fault
        if result.settings.first:
            result.settings.first(result)

    def _get_ready(self, wanted: Sequence[Result]) -> None:
        """Where nothing is to be made, nothing cached is read, so none of it need be hashed."""
        if self._run.is_building and not all(Path(result.path).exists() for result in wanted):
            for damaged in self._inspector.discard_damaged(wanted):
                self._prepare(damaged)

    @cached_property
    def _inspector(self) -> Inspector:
        return Inspector(self._pins.stats)

    def _recipe(self, variant: Variant[Entry]) -> Recipe:
        if variant.name not in self._recipes:
            self._recipes[variant.name] = recipe_of(variant, self._pins)
            if self._run.is_building:
                history.add(variant.name, self._layers)
        return self._recipes[variant.name]

    @cached_property
    def _inventory(self) -> tuple[Keys, dict[str, str]]:
        return self.take_inventory()

    def take_inventory(self) -> tuple[Keys, dict[str, str]]:
        """Return all results that the config leads to, and why any variant's may be wrong."""
        pins = Pinboard(self.config.model_copy(update={"locked": False}), recording=False)
        keys, faults, recipes = Keys(Fingerprints(pins.stats)), {}, {}
        for name, variant in self.config.variants.items():
            try:
                recipes[name] = recipe_of(variant, pins)
                keys.find(self.everything, recipes[name])
                if doubt := pins.doubt(variant.entry_name, recipes[name].commit):
                    faults[name] = doubt
            except BuildError as error:
                faults[name] = str(error)
        with suppress(BuildError, KeyError):
            keys.find(self.released, self._together(lambda variant: recipes[variant.name]))
        return keys, faults

    def _result(self, wildcards: Any) -> Result:
        """A cluster's job starts from its own output, with no target that would name it."""
        key = wildcards.key
        if found := self._keys.results.get(key) or self._inventory[0].results.get(key):
            return found
        raise BuildError(f"No entry needs a result with the key {key} any more.")

    def need(
        self, source: Any, *, of: str | None = None, parts: Callable[[Any], Any] | None = None
    ) -> InputFunction:
        """An input: what `source` makes for this job's entry, or for its attribute `of`.

        `source` is a rule, or a function from the entry to rules. `parts` names their parts.
        """

        chosen = (lambda recipe: (source, getattr(recipe, of))) if of else source

        def paths(wildcards: Any) -> list[str]:
            if isinstance(wildcards, Asking):
                return wildcards.note(chosen)
            with self._stopping():
                found = self._keys.find(chosen, recipe := self._result(wildcards).recipe)
                names = parts(recipe) if parts else [""]
                return [result.path.format(part=name) for result in found for name in names]

        return paths

    def tool(self, source: Any) -> InputFunction:
        """An input that is no part of the key, and that a finished result does not wait for."""

        def paths(wildcards: Any) -> list[str]:
            if isinstance(wildcards, Asking):
                return []
            found, receipt = self.need(source)(wildcards), Path(self._result(wildcards).path)
            if not result_of(receipt).exists():
                return found
            made = receipt.stat().st_mtime if receipt.exists() else 0
            return [p for p in found if Path(p).exists() and Path(p).stat().st_mtime < made]

        return paths

    def path(self, rule: Any, recipe: Recipe) -> str:
        return self._keys.find(rule, recipe)[0].path

    def settings(self, names: str = "", **options: Any) -> Callable[..., list[str]]:
        """Return the param with a step's arguments: the settings as JSON, then a flag per input.

        `Settings` describes the options.
        """
        taken = Settings(names, **options)

        # Snakemake ignores changes in a param that takes `output`, so the key alone decides.
        def values(wildcards: Any, input: Any, output: Any, threads: int) -> list[str]:
            given, pinned = taken.given(self._result(wildcards).recipe)
            with self._stopping():
                for each in pinned if self._run.is_building else ():
                    each.save()
            given |= {"pinned": [str(each.record) for each in pinned]} if pinned else {}
            given |= {"threads": threads} | ({} if taken.sealed else _UNSEALED)
            return [json.dumps(given), *_format_flags(input)]

        vars(values)["settings"] = taken
        return values

    def memory(self, base: int | str, *, largest: str = "", **factors: float) -> Callable[..., int]:
        """A resource: `base` MB, plus a factor times the size of each named input or setting.

        With `largest`, only the largest file that matches that pattern counts.
        """

        def mem_mb(wildcards: Any, input: Any) -> int:
            recipe = self._result(wildcards).recipe
            needed = float(attrgetter(base)(recipe) if isinstance(base, str) else base)
            for name, factor in factors.items():
                if made := getattr(input, name):
                    found = Path(made[0]).glob(largest) if largest else files.members(Path(made[0]))
                    sizes = [0, *(member.stat().st_size for member in found)]
                else:
                    sizes = [getattr(recipe, name).size]
                needed += factor * (max(sizes) if largest else sum(sizes)) / 1e6
            limit = self._workflow.global_resources.get("mem_mb")
            return int(min(needed, limit.value) if limit is not None and limit.value else needed)

        return mem_mb

    def target(
        self, pattern: str, source: Any, names: Sequence[str] | None = None
    ) -> InputFunction:
        """The input of the target `pattern`: what `source` makes for the entry that it names.

        `source` is a function of the entry and of the pattern's other wildcards.
        """

        def paths(wildcards: Any) -> list[str]:
            others = dict(wildcards.items())
            with self._stopping():
                found, keys = [], self._keys
                asked = [others.pop("name")] if names is None else names
                for variant in (v for name in asked for v in self.config.select(name)):
                    with self._run.planning(variant.name, pattern):
                        recipe = self._recipe(variant)
                        found += (results := keys.find(source(recipe, **others), recipe))
                        recipe.settle()
                        self._get_ready(results)
                    self._run.watch(results)
                if self._run.is_building:
                    self._pins.stats.save()
                target = "" if names is not None else pattern.format(**wildcards)
                if not os.path.lexists(target):
                    self._run.new_targets.add(target)
                wanted = [result.path for result in found]
                return [*wanted, *self._overdue(target, wanted)]

        return paths

    def _overdue(self, target: str, wanted: Sequence[str]) -> list[str]:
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

    def _together(self, recipe: Callable[[Variant[Entry]], Recipe]) -> Recipe:
        variants = {v.name: v for name in self.config.release for v in self.config.select(name)}
        if not variants:
            raise BuildError("Nothing to release. List entries under `release:` in the config.")
        members = list(map(recipe, variants.values()))
        return members[0].but(name="release", members=members, names=[*variants]).to(str(CHECKSUMS))

    def release(self, wildcards: Any) -> list[str]:
        """An input: what is made of the entries under `release:` together."""
        with self._stopping():
            self._run.watch(found := self._keys.find(self.released, self._together(self._recipe)))
            self._get_ready(found)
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

    def print_inventory(self, rules: Iterable[str]) -> None:
        """For `npu-assets prune`: the key of every result that the config leads to."""
        keys, faults = self._inventory
        places = (path for result in keys.results.values() for path in earlier_places(result))
        earlier = [path.name.rpartition("-")[2] for path in places]
        print(json.dumps({"live": [*keys.results, *earlier], "faults": faults, "rules": [*rules]}))
