"""What the Hugging Face hub refuses is reported as what it is. The hub here is a mock, and no socket is opened."""

import errno
import sys

import huggingface_hub
import pytest

from parallelvlm import ParallelVLMError, VideoSpecDecoder
from parallelvlm.models import hub

from support.hub import publish

GATED = "someone/gated is gated: accept its terms at .*/someone/gated, and log in with `hf auth login` or give a token"


@pytest.fixture
def answer_with(monkeypatch):
    """answer_with(status, headers) sets what the hub says to every request."""
    session = huggingface_hub.get_session()
    http = sys.modules[type(session).__module__.partition(".")[0]]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)

    def set_answer(status, headers):
        transport = http.MockTransport(lambda _: http.Response(status, headers=headers))
        monkeypatch.setattr(session, "_transport_for_url", lambda _: transport)

    return set_answer


@pytest.fixture
def load(tmp_path):
    return lambda *names, **options: VideoSpecDecoder.from_pretrained(
        *names, device="cpu", cache_dir=tmp_path, token=False, **options
    )


@pytest.mark.parametrize("status", [401, 403], ids=["not logged in", "terms not accepted"])
def test_a_gated_repository_wherever_it_is_named(answer_with, load, smol, tmp_path, status):
    answer_with(status, {"X-Error-Code": "GatedRepo"})
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text('{"base_model_name_or_path": "someone/gated"}')
    for names, options in [
        (["someone/gated"], {}),
        ([smol], {"draft_model": "someone/gated"}),
        ([smol], {"adapter": "someone/gated"}),
        ([tmp_path / "lora"], {}),
    ]:
        with pytest.raises(ParallelVLMError, match=GATED):
            load(*names, **options)


def test_a_gated_model_loads_from_the_cache_until_its_weights_are_gone(answer_with, load, smol, tmp_path):
    answer_with(401, {"X-Error-Code": "GatedRepo"})
    publish(tmp_path, "someone/gated", "main", smol)
    assert load("someone/gated", "none").family == "SmolVLM2"
    next(tmp_path.rglob("model.safetensors")).unlink()
    with pytest.raises(ParallelVLMError, match=GATED):
        load("someone/gated", "none")


@pytest.mark.parametrize(
    ("status", "headers", "problem"),
    [
        (401, {"X-Error-Code": "RepoNotFound"}, "unknown model: .*no such model.*a private one needs a token"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "refused .*Invalid credentials"),
        (403, {"X-Error-Message": "Enable gated repositories for this token"}, "refused .*Enable gated repositories"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "refused .*is disabled"),
    ],
)
def test_other_refusals_keep_the_hubs_reason(answer_with, load, status, headers, problem):
    answer_with(status, headers)
    with pytest.raises(ParallelVLMError, match=problem):
        load("someone/tiny")


def test_a_cache_that_cannot_be_written_is_not_taken_for_an_unknown_model(load, monkeypatch):
    def fetch(*_, **__):
        raise OSError("Can't load the configuration") from OSError(errno.EROFS, "Read-only file system", "/cache")

    monkeypatch.setattr(hub.PreTrainedConfig, "get_config_dict", fetch)
    monkeypatch.setattr(hub, "cached_file", fetch)
    with pytest.raises(ParallelVLMError, match=r"cannot fetch someone/tiny into the cache \(read-only file system\)"):
        load("someone/tiny")
