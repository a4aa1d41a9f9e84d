"""The published figures as Markdown and as a plot. A page marks the place of each block with two comments."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from parallelvlm.eval.benchmarks.harness import llama_cpp_label
from parallelvlm.eval.method_names import PEERS
from parallelvlm.system.storage import replacing, write_json, write_text

PAGE, PLOT, DATA = "benchmarks.md", "speed.png", "benchmarks.json"
BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
WHOLE_ANSWERS = {"8-frames": 8, "64-frames": 64}
OURS = {"auto": "parallelvlm", "auto-fast": "parallelvlm, `fast`"}
WAYS = {"bf16": "bfloat16", "lookup": "prompt lookup", "assistant": "assisted", "compiled": "compiled"}
Figures = Mapping[str, Any]
Methods = Mapping[str, Mapping[str, Any]]


def label(method: str) -> str:
    if method in PEERS:
        return llama_cpp_label(PEERS[method])
    if method.startswith("stock"):
        return ", ".join(["transformers", *(WAYS[way] for way in method.split("-")[1:])])
    return OURS.get(method, f"`{method}`")


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    titles = [title if title.startswith("`") else title[:1].upper() + title[1:] for title in header]
    return "\n".join(f"| {' | '.join(row)} |" if row else "|---" * len(header) + "|" for row in (titles, (), *rows))


def _baseline(methods: Methods) -> str:
    """The fastest way to run transformers. Where that did not run, it is the first method."""
    stock = [name for name in methods if name.startswith("stock")] or list(methods)[:1]
    return max(stock, key=lambda name: methods[name]["end_to_end_speedup"])


def _timings(methods: Methods, name: str) -> list[str]:
    """Ratios are of totals over the videos."""
    row, base = methods[name], methods[_baseline(methods)]
    forms = {
        "first_token": "{first_token_seconds:.1f} s",
        "decode": "{tokens_per_second:.1f}",
        "end_to_end": "{total_seconds:.1f} s",
    }
    ratios = {part: f" ({row[f'{part}_speedup'] / base[f'{part}_speedup']:.2f}x)" * (row is not base) for part in forms}
    return [form.format(**row) + ratios[part] for part, form in forms.items()]


def _answers(methods: Methods) -> str:
    rows = [
        [
            label(name),
            *_timings(methods, name),
            f"{row['tokens_per_pass']:.2f}",
            "" if name in PEERS else f"{row['equal_runs']}/{row['runs']}",
        ]
        for name, row in methods.items()
    ]
    return _markdown(["method", "first token", "tokens/s", "end to end", "tokens/pass", "same answer"], rows)


def _compared(methods: Methods) -> list[str]:
    """The methods of the headline: of transformers' ways, only the fastest."""
    return [name for name in methods if name == _baseline(methods) or not name.startswith("stock")]


def _headline(sections: Figures) -> str:
    rows = [
        [str(frames), label(name), *_timings(sections[section]["methods"], name)]
        for section, frames in WHOLE_ANSWERS.items()
        for name in _compared(sections[section]["methods"])
    ]
    return _markdown(["frames", "method", "first token", "tokens/s", "end to end"], rows)


def _section(section: Figures) -> str:
    parts = [_answers(section["methods"])] if "methods" in section else []
    parts += [part if isinstance(part, str) else _markdown(**part) for part in section.get("parts", ())]
    how = f"Its command is `{section['command']}`." if parts else ""
    return "\n\n".join([*parts, " ".join([how, *(f"It leaves out {each}." for each in section["skipped"])]).strip()])


def _machine(figures: Figures) -> str:
    hardware = "{threads} threads of an {cpu} with {vector_width}".format(**figures["hardware"])
    versions = "torch {torch} and transformers {transformers}".format(**figures["versions"])
    minutes = sum(section.get("seconds", 0) for section in figures["sections"].values()) / 60
    origin = f"These figures are from commit {figures['commit']}, on {hardware}, with {versions}."
    return f"{origin} They took {minutes:.0f} minutes."


def blocks(figures: Figures) -> dict[str, str]:
    sections = figures["sections"]
    headline = {"headline": _headline(sections)} if WHOLE_ANSWERS.keys() <= sections.keys() else {}
    return {"machine": _machine(figures), **{name: _section(own) for name, own in sections.items()}, **headline}


def filled(text: str, figures: Figures) -> str:
    """A block that has not been measured says so. No figure of an earlier run stays beside the new ones."""
    written = blocks(figures)
    return BLOCK.sub(
        lambda block: f"{block[1]}{written.get(block[2], 'This has not been measured.')}\n{block[3]}", text
    )


def plot(sections: Figures, path: Path) -> None:
    figure = Figure((9, 2.3), layout="constrained")
    for axes, (section, frames) in zip(figure.subplots(1, 2), WHOLE_ANSWERS.items(), strict=True):
        methods = sections[section]["methods"]
        names = _compared(methods)
        labels = [label(name).replace("`", "") if name in OURS else label(name).partition(",")[0] for name in names]
        first, total = ([methods[name][key] for name in names] for key in ("first_token_seconds", "total_seconds"))
        whole = axes.barh(labels, total, color=["#6ee7b7" if name in OURS else "#d1d5db" for name in names])
        axes.barh(labels, first, color=["#059669" if name in OURS else "#6b7280" for name in names])
        axes.bar_label(whole, fmt="%.0f s", padding=3)
        axes.set(title=f"An answer about {frames} frames", xticks=[], xlim=(0, 1.16 * max(total)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("The dark part is the wait for the first token, and the light part is decoding.", fontsize=9)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=130)


def write(figures: Figures, docs: Path) -> None:
    for page in filter(Path.exists, (docs / PAGE, docs.absolute().parent / "README.md")):
        write_text(page, filled(page.read_text("utf-8"), figures))
    if WHOLE_ANSWERS.keys() <= figures["sections"].keys():
        plot(figures["sections"], docs / PLOT)
    write_json(docs / DATA, figures)
