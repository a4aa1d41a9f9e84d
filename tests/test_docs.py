"""Every example of the manual runs, on tiny models, and its links lead somewhere."""

import io
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from parallelvlm.cli import main
from parallelvlm.options import DEFAULT_MODEL, FRAME_EMBEDDER

from support.adapters import adapted, lora
from support.browsing import free_port
from support.serving import wait_until
from support.training import SMALL_DRAFTER, SMALL_HEAD

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
QWEN = "Qwen/Qwen2.5-VL-7B-Instruct"
DATA_FILES = {"csv": "questions.csv", "json": "shapes.jsonl"}  # what an example in that language is saved as
SERVERS = {"serve": "http://127.0.0.1:8000", "demo": "http://127.0.0.1:7860"}
# What stands in for a camera, and keeps a long run short.
SUBSTITUTES = {
    "rtsp://admin:${DOOR_PASSWORD}@camera/live": "clip.mp4",
    "watch rtsp://camera/live": "watch clip.mp4",
    "--minutes 30": f"--minutes 30 --videos videos/ --epochs 0.1 {SMALL_DRAFTER}",
    "--shapes shapes.jsonl": f"--shapes shapes.jsonl --epochs 1 {SMALL_HEAD}",
    "--synthetic qwen2.5-vl-7b": "--synthetic tiny",
    "bench/*.mp4": "clip.mp4 --sections batching",
}


def examples(page):
    return FENCED.findall(page.read_text("utf-8"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, checkpoint, caller, siglip, clip, other_clip):
    """What the examples name. A model's id is a folder here, so nothing is downloaded."""
    folder = tmp_path_factory.mktemp("examples")
    (folder / "videos").mkdir(), (folder / "docs").mkdir()
    files = {
        "clip.mp4": clip,
        "before.mp4": clip,
        "after.mp4": other_clip,
        "videos/a.mp4": clip,
        "videos/b.mp4": other_clip,
    }
    for name, source in (files | {"docs": ROOT / "docs" / "benchmarks.md"}).items():
        shutil.copy(source, folder / name)
    models = {DEFAULT_MODEL: checkpoint("smolvlm"), QWEN: checkpoint("qwen2_5"), FRAME_EMBEDDER: siglip}
    models |= {"Qwen/Qwen3-VL-8B-Instruct": caller(), "Qwen/Qwen3.5-4B": checkpoint("qwen3_5_moe")}
    for name, source in models.items():
        shutil.copytree(source, folder / name)
    adapted(folder / QWEN, lora()).model.save_pretrained(folder / "my-lora", save_embedding_layers=False)
    return folder


@contextmanager
def in_background(words):
    """Gives the address of a command that serves."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", *words, f"--port={port}"]) as process:

        def is_up():
            assert process.poll() is None
            try:
                return httpx.get(f"http://127.0.0.1:{port}/", trust_env=False).status_code
            except httpx.TransportError:
                return False

        try:
            wait_until(is_up)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def marked(page):
    commands = "".join(code for language, code in examples(page) if language == "sh")
    is_slow = re.search(r"&|parallelvlm (train|bench)", commands)
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples(page)])
def test_the_examples_of_a_page_run_in_order(page, folder, monkeypatch, tmp_path):
    if "library.index" in str(examples(page)):
        pytest.importorskip("lancedb")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PARALLELVLM_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("parallelvlm.eval.machine.PROBE_BYTES", {"cpu": 1 << 20})
    substitutes, names = dict(SUBSTITUTES), {"__name__": __name__}

    def substituted(code):
        for written, used in substitutes.items():
            code = code.replace(written, used)
        return code

    for language, code in examples(page):
        if language in DATA_FILES:
            Path(DATA_FILES[language]).write_text(code)
    with ExitStack() as servers:
        for language, code in examples(page):
            assert language in ("python", "sh", *DATA_FILES)
            if language == "python":
                exec(compile(substituted(code), page.name, "exec"), names)
            for line in code.splitlines() if language == "sh" else ():
                words = shlex.split(substituted(line), comments=True)
                if words[0] == "make":  # these install, and one of them runs this test
                    subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
                elif words[-1] == "&":
                    substitutes[SERVERS[words[1]]] = servers.enter_context(in_background(words[:-1]))
                else:
                    monkeypatch.setattr(sys, "stdin", io.StringIO("Why?\n"))
                    assert (words[0], main(words[1:])) == ("parallelvlm", 0), line


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r'(?:\]\(|src=")(?!https:)([^)#"]*)#?([^)"]*)', prose(page))


OTHERS = [ROOT / "CHANGELOG.md", ROOT / "parallelvlm/drafting/block/bundled/README.md"]


@pytest.mark.parametrize("page", [*PAGES, *OTHERS], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_links_every_page_and_the_code_names_only_those():
    pages = {f"docs/{page.name}" for page in PAGES[1:]}
    assert pages <= {name for name, _ in links(PAGES[0])}
    sources = (path for top in ("parallelvlm", "kernels", "eval", "demos") for path in (ROOT / top).rglob("*.py"))
    assert {name for path in sources for name in re.findall(r"docs/\w+\.md", path.read_text("utf-8"))} <= pages
