"""A summary as bars, one row for each method and so for each point of a sweep."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from parallelvlm.system.storage import replacing

PANELS = {
    "accuracy": "accuracy",
    "chrf": "chrF",
    "tokens_per_pass": "tokens per pass",
    "tokens_per_second": "tokens per second",
    "decode_speedup": "decode speed-up",
    "end_to_end_speedup": "end-to-end speed-up",
}


def plot(summary: dict[str, Any], path: Path) -> None:
    methods = summary["methods"]
    keys = [key for key in PANELS if any(row[key] is not None for row in methods.values())] or ["accuracy"]
    figure = Figure((2 + 2.6 * len(keys), 1.2 + 0.35 * len(methods)), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys), sharey=True, squeeze=False)[0], keys, strict=True):
        axes.set(
            title=PANELS[key], yticks=range(len(methods)), yticklabels=list(methods), ylim=(len(methods) - 0.5, -0.5)
        )
        axes.spines[["top", "right"]].set_visible(False)
        for place, row in enumerate(methods.values()):
            value, interval = row[key], row.get(f"{key}_interval")
            if isinstance(value, dict):
                interval = value.get("interval")
                value = value["score" if key == "chrf" else "ratio"]
            if value is not None:
                axes.barh(place, value, color="#10b981")
            if interval:
                axes.plot(interval, [place, place], "k|-", linewidth=1)
        if key.endswith("speedup"):
            axes.axvline(1, color="grey", linestyle=":")
            axes.set_xlabel(f"times {summary['baseline']}")
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=130)
