import functools
import gc
import os
import threading

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores; PyTorch reads this when it is imported
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

os.environ["PARALLELVLM_CACHE"] = os.devnull  # so that no test finds the drafters that you have trained
os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported, which transformers may do

from hypothesis import HealthCheck, settings

from parallelvlm import load_video

from support import tiny

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A GPU machine often lacks PyAV and Gradio, so a run of the GPU tests imports no other test module or folder."""
    markers = set(config.option.markexpr.split()) - {"or", "and"}
    if markers and markers <= {"cuda", "triton"} and (collection_path.is_dir() or collection_path.match("test_*.py")):
        modules = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
        texts = (module.read_text("utf-8") for module in modules)
        return not any(f"pytest.mark.{marker}" in text for text in texts for marker in markers) or None
    return None


def pytest_generate_tests(metafunc):
    """A test that uses `family`, `stock` or `decoder` runs on a few families, or on those of its `families` marker."""
    has_its_own = any("family" in marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    if "family" in metafunc.fixturenames and not has_its_own:
        marker = metafunc.definition.get_closest_marker("families")
        metafunc.parametrize("family", marker.args if marker else tiny.VARIED, indirect=True, scope="session")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end. A file goes by family."""
    slowest = ("test_triton", "test_real_model", "test_package", "test_large_models", "test_training", "test_eval")

    def place(item):
        family = item.callspec.params.get("family", "") if hasattr(item, "callspec") else ""
        return item.path.stem not in slowest, item.path, family

    items.sort(key=place)


def pytest_collection_finish():
    """PyTorch and transformers have made millions of objects, which each full collection would walk."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not (torch.cuda.is_available() or item.config.option.setuponly):
        pytest.skip("needs an NVIDIA card")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family, **changes) is the folder of a tiny model."""

    @functools.cache
    def make(family, **changes):
        return tiny.save_checkpoint(family, tmp_path_factory.mktemp(family), **changes)

    return make


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """caller(template) is the folder of a tiny Qwen that can call tools."""
    from support.tools import save_caller

    return functools.cache(lambda template="own": save_caller(tmp_path_factory.mktemp(template), template))


@pytest.fixture(scope="session")
def family(request):
    return request.param


@pytest.fixture(scope="session")
def stock(checkpoint, family):
    return tiny.load_stock(checkpoint(family))


@pytest.fixture(scope="session")
def decoder(stock):
    """Has no drafter, and reuses no prefill."""
    return tiny.load_plain(stock.folder)


@pytest.fixture(scope="session")
def smol(checkpoint):
    """The folder of one family's model, for what does not depend on the family."""
    return checkpoint("smolvlm")


@pytest.fixture(scope="session")
def llava(checkpoint):
    """The same for the GPU tests, since SmolVLM2's processor needs num2words."""
    return checkpoint("llava")


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """The folder of a tiny SigLIP that knows the names of four colours."""
    from support.embedders import save_siglip  # it needs PyAV

    return save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def sentence_model(tmp_path_factory):
    from support.embedders import save_sentence_model

    return save_sentence_model(tmp_path_factory.mktemp("sentences"))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return tiny.save_clip(tmp_path_factory.mktemp("clips") / "a.mp4", seed=1)


@pytest.fixture(scope="session")
def other_clip(tmp_path_factory):
    return tiny.save_clip(tmp_path_factory.mktemp("clips") / "b.mp4", seed=2, count=9, rate=3, size=(64, 96))


@pytest.fixture(scope="session")
def video(clip):
    return load_video(clip, num_frames=8)


@pytest.fixture
def prompt_reads(monkeypatch):
    """The engine waits for each read and does not pass over its request, so the order of its work is fixed."""
    monkeypatch.setattr("parallelvlm.models.read_ahead.ReadAhead.is_ready", True)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    """A thread that has been told to end may take a moment. One that an earlier test left is that test's fault."""
    earlier = set(threading.enumerate())
    yield
    ours = [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("parallelvlm")]
    for thread in ours:
        thread.join(60)
    assert not [thread.name for thread in ours if thread.is_alive()]
