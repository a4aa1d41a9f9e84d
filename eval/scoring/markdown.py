"""A summary as tables."""

from collections.abc import Callable
from typing import Any

from parallelvlm.eval.tables import lossy_lines, machine_line, table

Record = dict[str, Any]


def _speedup(speedup: Record) -> str:
    return f"{speedup['ratio']:.2f}x" + (
        " ({:.2f} to {:.2f})".format(*speedup["interval"]) if speedup["interval"] else ""
    )


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "accuracy": ("accuracy", "{:.1%}".format),
    "accuracy_interval": ("its interval", lambda ends: "{:.0%} to {:.0%}".format(*ends)),
    "score": ("mean over groups", "{:.1%}".format),
    "exact_match": ("exact match", "{:.1%}".format),
    "chrf": ("chrF", lambda chrf: f"{chrf['score']:.1f}"),
    "failed": ("failed", str),
    "identical": ("identical", "{:.1%}".format),
    "tokens_per_pass": ("tokens/pass", "{:.2f}".format),
    "first_token_seconds": ("first token, s", "{:.2f}".format),
    "tokens_per_second": ("tokens/s", "{:.1f}".format),
    "decode_speedup": ("decode", _speedup),
    "end_to_end_speedup": ("end to end", _speedup),
}


def markdown(summary: Record) -> str:
    methods = summary["methods"]
    keys = [key for key in COLUMNS if any(row.get(key) is not None for row in methods.values())]
    keys = [key for key in keys if key != "score" or summary["mean_over"]]
    choices = summary.get("multiple_choice")
    keys = [key for key in keys if key != "exact_match" or choices]  # else the accuracy is the same figure
    rows = (
        [name, *("-" if row[key] is None else COLUMNS[key][1](row[key]) for key in keys)]
        for name, row in methods.items()
    )
    scored = next(iter(methods.values()))["scored"]
    notes = f"{summary['samples']} samples, {scored} in the accuracy; one that failed counts as wrong."
    notes += " Intervals are of 95%."
    if "accuracy" in keys and choices == 0:
        notes += " No question has options, so accuracy is the share of replies that equal their reference."
    elif "accuracy" in keys and "exact_match" in keys:
        notes += " Accuracy is over the multiple-choice questions, and exact match and chrF are over the others."
    if len(methods) > 1:
        notes += f" Answers and speeds are compared with those of {summary['baseline']}."
    notes = " ".join([notes, *lossy_lines(methods)])
    parts = [table(["method", *(COLUMNS[key][0] for key in keys)], rows), notes]
    for kind, groups in next(iter(methods.values()))["breakdown"].items():
        rows = (
            [group, own["samples"], *(f"{row['breakdown'][kind][group]['accuracy']:.1%}" for row in methods.values())]
            for group, own in groups.items()
        )
        parts.append(table([kind, "samples", *methods], rows))
    for name, row in methods.items():
        if gaps := [each["gap"] for each in row["differences"] if each["gap"] is not None]:
            parts.append(
                f"{name}: where an answer first differs, the best two logits are at most {max(gaps):.3g} apart."
            )
    return "\n\n".join([*parts, machine_line(summary)]) + "\n"
