"""The device's picks against the host's: on the card if there is one, and on the CPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig

from parallelvlm.drafting import Draft
from parallelvlm.engine.accept import accept
from parallelvlm.engine.device_sampling import DeviceSampler
from parallelvlm.engine.sampling import Sampler
from parallelvlm.options import GenerationOptions

from support.sampling import picks_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
VOCABULARY, PROMPT = 300, [3, 5, 8, 8]
RULES = {
    "repetition_penalty": st.sampled_from([1.05, 3.0]),
    "min_new_tokens": st.integers(0, 8),
    "suppress_tokens": st.just([1, 2, 999]),
    "begin_suppress_tokens": st.just([4]),
    "presence_penalty": st.sampled_from([-0.5, 1.5]),
    "frequency_penalty": st.sampled_from([-0.3, 2.0]),
    "logit_bias": st.just({0: 2.5, "9": -1, 200: 4}),
}
FILTERS = {
    "temperature": st.sampled_from([1e-6, 0.7, 2.0]),
    "top_k": st.sampled_from([0, 1, 20, 290]),
    "top_p": st.sampled_from([0.001, 0.8]),
    "min_p": st.just(0.1),
    "typical_p": st.just(0.7),
    "epsilon_cutoff": st.just(0.01),
}
CONFIGS = st.fixed_dictionaries({}, optional=RULES) | st.fixed_dictionaries(
    {"do_sample": st.just(True)}, optional=RULES | FILTERS
)


def sampler(seed=0, **config):
    own = {name: config.pop(name) for name in config.keys() & {"presence_penalty", "frequency_penalty", "logit_bias"}}
    options = GenerationOptions(seed=seed, **own)
    return Sampler(GenerationConfig(eos_token_id=[6, 7], **config), options, PROMPT, None, VOCABULARY)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=150)
@given(config=CONFIGS, seed=st.integers(0, 2**64 - 1), parents=st.lists(st.integers(0, 99), max_size=7))
def test_every_row_gets_the_hosts_pick(device, config, seed, parents):
    chance, host, answer = torch.Generator().manual_seed(seed), sampler(seed, **config), [9, 0, 11]
    tokens = torch.randint(16, (len(parents),), generator=chance).tolist()
    draft = Draft(tokens, [parent % row for row, parent in enumerate(parents, 1)])
    logits = torch.randn(len(draft) + 1, VOCABULARY, generator=chance)
    logits[:, :16] += 3  # the tokens that the rules fall on are the likeliest
    logits = logits.bfloat16()  # and some tie

    paths = [answer]
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        paths.append([*paths[parent], token])
    wanted = [host.pick(row, path) for row, path in zip(logits, paths, strict=True)]
    ids = torch.tensor([answer[-1], *tokens])
    picks = picks_of(host, logits.to(device), ids, draft.mask(), answer)
    assert [token for token, _ in picks] == [token for token, _ in wanted]
    assert [gap for _, gap in picks] == pytest.approx([gap for _, gap in wanted], abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_more_ties_than_it_has_room_for_are_left_to_the_host(device):
    host, logits = sampler(do_sample=True), torch.zeros(1, VOCABULARY, device=device)
    picks = picks_of(host, logits, torch.tensor([9]), None, [9])
    assert picks == [None]
    assert accept(Draft(), logits, [9], host, picks).tokens == [host.pick(logits[0], [9])[0]]


@pytest.mark.parametrize("rule", [{"no_repeat_ngram_size": 2}, {"bad_words_ids": [[1, 2]]}, {"eta_cutoff": 0.1}])
def test_other_rules_stay_on_the_host(rule):
    assert DeviceSampler.supports(sampler(do_sample=True))
    assert not DeviceSampler.supports(sampler(do_sample=True, **rule))


def test_it_reads_nothing_before_its_one_wait():
    """A tensor on the meta device has no values, so code that would wait for one raises."""
    own = {"frequency_penalty": 1, "logit_bias": {1: 2}}
    host = sampler(do_sample=True, top_p=0.8, repetition_penalty=1.1, min_new_tokens=5, suppress_tokens=[1], **own)
    logits, ids = torch.empty(3, VOCABULARY, device="meta"), torch.empty(3, dtype=torch.long, device="meta")
    tokens, gaps = DeviceSampler(host, logits.device).queue(logits, ids, None, [9])
    assert tokens.shape == gaps.shape == (3,)
