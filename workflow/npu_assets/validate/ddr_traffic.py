"""The check_traffic step adds up the bytes that a model reads for a token, which set its speed."""

from pathlib import Path
from statistics import fmean

from npu_assets.base import files
from npu_assets.bundle.results import judge, skip, write_checks

NAME, LEVEL = "traffic", "structure"
_MOST_RATIO, _SLACK_BYTES = 1.3, 4e6  # the slack is for the program, which is read too


def check(*, parts: list[Path], quantized: Path, bits: float | None, output: Path) -> None:
    """Write the check of DDR traffic. It warns of a graph that reads far more than it needs."""
    found = [files.read_json(part / "traffic.json")["graphs"] for part in parts]
    layers = files.read_json(quantized / "layers.json")["layers"]
    reached = round(fmean(layer["bits_per_weight"] for layer in layers), 3)
    graphs = [graph for part in found for graph in part]
    if not all(found):
        unknown = skip(NAME, LEVEL, "This compiler does not say what the graphs read.")
        write_checks(output, [unknown.model_copy(update={"metrics": {"bits_per_weight": reached}})])
        return
    by_context = {
        context: sum(g["read"] for g in graphs if (g["window"], g["context"]) == (1, context))
        for context in sorted({graph["context"] for graph in graphs})
    }
    faults = [
        f"{g['graph']} reads {g['read'] / 1e6:.0f} MB at context {g['context']}, for"
        f" {g['needed'] / 1e6:.0f} MB of weights and cache, which will slow it down. A shorter"
        " prompt_window or context_length may end that."
        for g in graphs
        if g["read"] > _MOST_RATIO * g["needed"] + _SLACK_BYTES
    ]
    if bits and reached > bits:
        faults.append(f"Outlier channels bring the layers to {reached} bits a weight, over {bits}.")
    metrics = {
        "bits_per_weight": reached,
        "token_read_bytes": by_context[max(by_context)],
        "token_read_bytes_by_context": by_context,
        "graphs": graphs,
    }
    success = (
        f"The layers take {reached:.2f} bits a weight. A token reads"
        f" {by_context[max(by_context)] / 1e6:,.1f} MB, and no graph much more than its weights and"
        " cache."
    )
    result = judge(NAME, LEVEL, faults, success, metrics=metrics)
    write_checks(output, [result.model_copy(update={"status": "warning"}) if faults else result])
