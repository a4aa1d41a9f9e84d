"""The command that measures the published figures, and the pages that it writes."""

import json
import shutil
from pathlib import Path

import pytest

from parallelvlm.cli import main
from parallelvlm.eval.benchmarks import pages, published, sections

ROOT = Path(__file__).parents[3]


def test_the_pages_have_the_figures_that_were_measured():
    figures = json.loads((ROOT / "docs" / pages.DATA).read_text())
    texts = [page.read_text("utf-8") for page in (ROOT / "README.md", ROOT / "docs" / pages.PAGE)]
    assert [pages.filled(text, figures) for text in texts] == texts
    assert {block[2] for text in texts for block in pages.BLOCK.finditer(text)} == {
        "machine",
        "headline",
        *sections.SECTIONS,
    }


def test_the_fastest_peers_become_the_baselines(tmp_path):
    seconds = {"stock": 9, "stock-lookup": 8, "stock-compiled": 7, "llama.cpp": 6, "llama.cpp-flash": 5}
    done = {"peers": {"methods": {name: {"total_seconds": own} for name, own in seconds.items()}}}
    plan = sections.SECTIONS["64-frames"](sections.Setting(["a.mp4", "b.mp4"], tmp_path, "m", done))
    assert plan.words[1:6] == [
        "a.mp4",
        "--num-frames",
        "64",
        "--methods",
        "stock,stock-compiled,llama.cpp-flash,auto,auto-fast",
    ]


def test_it_measures_once_names_what_is_absent_and_writes_the_pages(smol, clip, tmp_path, monkeypatch, capsys):
    runs = []
    monkeypatch.setattr("parallelvlm.eval.machine.PROBE_BYTES", {"cpu": 1 << 20})
    monkeypatch.setattr(published.harness, "in_fresh_process", lambda run, *given: runs.append(1) or run(*given))
    for module in (sections, published.harness):
        monkeypatch.setattr(module, "find_spec", lambda _: None)
    monkeypatch.setattr(sections, "STOCK_WAYS", ("stock", "stock-lookup"))
    (docs := tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs" / pages.PAGE, docs), shutil.copy(ROOT / "README.md", tmp_path)
    command = ["bench", "published", str(tmp_path / "run"), str(clip), f"--model={smol}", f"--docs={docs}"]
    assert main([*command, "--sections=peers,8-frames"]) == 0 and len(runs) == 2
    assert main([*command, "--sections=peers,8-frames,64-frames,search"]) == 0 and len(runs) == 3
    page = (docs / pages.PAGE).read_text()
    assert "It leaves out llama.cpp, which is not installed." in page and "This has not been measured." in page
    assert "bench answers a.mp4 --num-frames 64" in page and str(clip) not in page
    assert "| 64 | parallelvlm |" in (tmp_path / "README.md").read_text() and (docs / pages.PLOT).stat().st_size

    monkeypatch.setattr(published, "source_commit", lambda: "another")
    assert main(command) == 2 and "from other code" in capsys.readouterr().err


@pytest.mark.slow
def test_commands_compares_a_local_answer_with_the_servers(smol, clip, capsys):
    assert main(["bench", "commands", str(clip), f"--model={smol}", "--max-new-tokens=4"]) == 0
    assert "the same answer for 1 of 1" in capsys.readouterr().out
