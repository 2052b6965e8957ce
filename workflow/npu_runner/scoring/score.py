"""An ONNX or LiteRT model's score says how far all its outputs are from the reference's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from npu_runner.scoring.outputs import LABEL_LIMITS, Array, Finding, Json, OutputScore


class Score:
    """A score gathers the errors of every output, over all samples of each group.

    `gates` has `outputs`, the limits of each, or else a `min_sqnr_db` for all.
    """

    def __init__(self, names: Sequence[str], gates: Json) -> None:
        limits = gates.get("outputs") or [{"min_sqnr_db": gates["min_sqnr_db"]}] * len(names)
        layouts = gates.get("layouts") or [None] * len(names)
        self._described = list(zip(names, limits, layouts, strict=True))
        self._groups: dict[str, list[OutputScore]] = {}
        self._gates = gates

    def add(
        self,
        wanted: Sequence[Array],
        got: Sequence[Array],
        mask: Array | None = None,
        ties: Mapping[str, Array] | None = None,
        group: str = "",
    ) -> None:
        """Add one sample's outputs to a group.

        `ties` has as `out_<n>` a stack of what near ties would make of an output's numbers.
        """
        if group not in self._groups:
            self._groups[group] = [OutputScore(*each) for each in self._described]
        triples = zip(self._groups[group], wanted, got, strict=True)
        for number, (output, right, found) in enumerate(triples):
            if output.limits:
                with np.errstate(all="ignore"):
                    right = np.atleast_1d(right).astype(np.float64)
                    found = found.astype(np.float64).reshape(right.shape)
                    output.add(right, found, mask, (ties or {}).get(f"out_{number}"))

    def _find_worst(self, key: str, measure: Callable[[OutputScore], float]) -> dict[str, float]:
        """Return the value of the worst group, for each output that has this limit."""
        columns = zip(*self._groups.values(), strict=True)
        return {c[0].name: min(map(measure, c)) for c in columns if c[0].limits.get(key)}

    def _list_findings(self) -> list[tuple[str, str, Finding]]:
        """Return each finding after its group and the name of its output."""
        how = self._gates.get("by_spread", True), self._gates.get("is_excerpt", False)
        with np.errstate(all="ignore"):
            return [
                (group, output.name, found)
                for group, outputs in self._groups.items()
                for output in outputs
                for found in output.judge(*how, group)
            ]

    def list_error_ratios(self) -> list[float]:
        """Return each finding's error as a share of what its limit allows."""
        return [found.error_ratio for *_, found in self._list_findings()]

    def is_any_group_right(self) -> bool:
        """Return whether the samples of some group meet every limit."""
        failed = {group for group, _, found in self._list_findings() if not found.is_met}
        return bool(self._groups.keys() - failed)

    def judge(self) -> tuple[list[str], str, dict[str, Any]]:
        """Return the faults, the nearest miss of each kind in words, and the metrics."""
        findings = self._list_findings()
        worst: dict[str, Finding] = {}
        slices: dict[str, float] = {}
        for _, name, found in findings:
            worst[found.key] = max(worst.get(found.key, found), found, key=lambda f: f.error_ratio)
            if found.key == "min_slice_sqnr_db":
                slices[name] = min(slices.get(name, found.value), found.value)
        numeric = [
            o for each in self._groups.values() for o in each if o.limits.keys() - LABEL_LIMITS
        ]
        metrics = {
            "sqnr_db": self._find_worst("min_sqnr_db", lambda output: output.sqnr_db),
            "slice_sqnr_db": slices,
            "equal": self._find_worst("min_equal", lambda output: output.labels.equal),
            "counts_near_ties": False,
            "cosine": min((output.cosine for output in numeric), default=None),
            "top1": min((o.top1 for o in numeric if o.name == numeric[0].name), default=None),
            **self._gates,
        }
        faults = [found.words for *_, found in findings if not found.is_met]
        return faults, ", ".join(found.words for found in worst.values()), metrics
