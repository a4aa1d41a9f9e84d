"""What an installed user gets."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("compiler", [True, False], ids=["compiler", "no compiler"])
@pytest.mark.slow
def test_a_wheel_works_outside_the_checkout(smol, clip, tmp_path, compiler):
    junk = shutil.ignore_patterns(".*", "*.so", "build", "dist", "*.egg-info", "__pycache__", "*venv*")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=junk)
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", tmp_path, source]
    subprocess.run(build, env=os.environ | ({} if compiler else {"CC": "false"}), check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = set(wheel.namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"parallelvlm"}
    assert {"parallelvlm/drafting/block/bundled/model.safetensors", "parallelvlm/eval/benchmarks/command.py"} <= names
    assert {
        f"parallelvlm/{path.relative_to(source / 'parallelvlm')}" for path in source.glob("parallelvlm/**/*.py")
    } <= names

    model = ["--model", str(smol), "--device", "cpu"]
    commands = [["ask", *model, "--max-new-tokens", "2"], ["watch", str(clip), "--when", "Is it red?", *model]]
    commands += [["serve"], ["demo"], ["index", str(clip), "--out", "index"], ["search", "index", "red"]]
    script = [sys.executable, "-c", WITH_NO_EXTRAS, json.dumps(commands)]
    done = subprocess.run(script, cwd=tmp_path / "site", check=True, capture_output=True, text=True)
    assert ("kernels pytorch" in done.stderr) == ("not compiled" in done.stderr) == (not compiler)
    assert done.stdout.endswith("[0, 0, 2, 2, 2, 2]\n")
    assert re.findall(r"pip install 'parallelvlm\[(\w+)\]'", done.stderr) == ["serve", "demo", "index", "index"]


WITH_NO_EXTRAS = """
import json, sys
sys.modules.update(dict.fromkeys(["fastapi", "gradio", "lancedb", "prometheus_client", "starlette", "uvicorn"]))
from parallelvlm.cli import main
print([main(words) for words in json.loads(sys.argv[1])])
"""
BARE_MACHINE = """
import socket, sys, pytest
sys.modules.update(dict.fromkeys(["av", "decord", "gradio", "gradio_client", "num2words", "playwright"]))
socket.socket.connect = lambda *_: pytest.fail("a GPU test used the network")
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_the_gpu_tests_need_no_video_library_demo_or_network():
    """It sets up every test's fixtures, those of `cuda` too, and runs one whole answer."""

    def run(*arguments):
        command = [sys.executable, "-c", BARE_MACHINE, "-m", "cuda or triton", "-p", "no:cacheprovider", *arguments]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout

    assert "test_every_drafter_gives_stock_tokens[qwen3" in run("--setup-only").partition("wanted")[2]
    assert "1 passed, 1 skipped" in run("-k", "whole_speculative and (qwen2_5 or smolvlm)")


def test_asking_loads_nothing_that_only_other_commands_need(smol):
    unused = ["fastapi", "gradio", "lancedb", "llguidance", "matplotlib", "peft", "pyarrow", "sacrebleu"]
    script = "import sys; from parallelvlm.cli import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "ask", "--model", smol, "--max-new-tokens", "2"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "torch" in loaded
    assert [name for name in unused if name in loaded] == []


DISTRIBUTIONS = {  # where the names differ
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "fla": "flash-linear-attention",
    "llama_cpp": "llama-cpp-python",
}
EXTRAS = {  # the files that may import from each extra
    "serve": ("parallelvlm/server/*", "parallelvlm/cli/serve.py", "eval/benchmarks/servers.py"),
    "demo": ("demos/*",),
    "index": ("parallelvlm/index/vectors.py",),
    "decord": ("parallelvlm/video/with_decord.py",),
    "fla": ("parallelvlm/runtime/backends/triton_fla.py",),
    "lmms-eval": ("eval/lmms*.py",),
    "llama-cpp": ("eval/benchmarks/llamacpp.py", "eval/benchmarks/gguf_files.py"),
    "dev": ("tests/*",),
}


def imported_distributions(path):
    modules = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    own = {"parallelvlm", *(entry.stem for entry in (ROOT / "tests").iterdir())}
    foreign = {module.partition(".")[0] for module in modules} - own - sys.stdlib_module_names - {"tomllib"}
    return {canonicalize_name(DISTRIBUTIONS.get(module, module)) for module in foreign}


def test_every_import_is_declared_for_those_who_run_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    def installed_by(lines):
        for requirement in map(Requirement, lines):
            yield canonicalize_name(requirement.name)
            for extra in requirement.extras if requirement.name == "parallelvlm" else ():
                yield from installed_by(project["optional-dependencies"][extra])

    undeclared = {}
    for path in (
        path for top in ("parallelvlm", "kernels", "eval", "demos", "tests") for path in (ROOT / top).rglob("*.py")
    ):
        name = path.resolve().relative_to(ROOT.resolve()).as_posix()
        extras = [extra for extra, patterns in EXTRAS.items() if any(fnmatch(name, each) for each in patterns)]
        declared = set(installed_by([*project["dependencies"], f"parallelvlm[{','.join(extras)}]"]))
        if missing := imported_distributions(path) - declared:
            undeclared[name] = missing
    assert undeclared == {}


def test_no_test_module_imports_another():
    pattern = re.compile(r"^\s*(?:from|import) (?:\w+\.)*test_\w+", re.MULTILINE)
    assert [path.name for path in (ROOT / "tests").rglob("*.py") if pattern.search(path.read_text("utf-8"))] == []
