"""Near a temperature of 0, tokens whose logits are equal are still equally likely."""

import pytest
import torch
from scipy import stats

from parallelvlm import VideoSpecDecoder

from support import tiny
from support.drafters import random_checkpoint
from support.sampling import picks_of, sampler

LOGITS = torch.tensor([3.0, 20.0, 19.9, 20.0])


def on_the_host(drawn):
    return drawn.pick(LOGITS, [])[0]


def in_a_drafter(drawn):
    return int(drawn.guess(LOGITS, 0, torch.tensor([], dtype=torch.long)))


def on_the_device(drawn):
    [(token, _)] = picks_of(drawn, LOGITS[None], torch.tensor([1]), None, [])
    return token


@pytest.mark.parametrize("pick", [on_the_host, in_a_drafter, on_the_device])
@pytest.mark.parametrize("temperature", [1e-6, 1e-12, 1e-60])
def test_a_tie_is_split_evenly(pick, temperature):
    picks = [pick(sampler(seed, 4, temperature=temperature)) for seed in range(300)]
    assert set(picks) == {1, 3}
    assert stats.binomtest(picks.count(1), len(picks)).pvalue > 0.001


@pytest.mark.parametrize("temperature", [0.01, 0.7, 1.5])
def test_at_ordinary_temperatures_the_scores_are_as_they_were(temperature):
    drawn = sampler(3, 4, temperature=temperature)
    assert torch.equal(drawn.scores(LOGITS, []), LOGITS / temperature + drawn.noise(0, torch.arange(4)))


@pytest.mark.parametrize("temperature", [1e-6, 1e-60])
def test_every_drafter_splits_a_models_ties_in_the_same_way(smol, tmp_path, temperature):
    stock, video = tiny.Stock(smol), tiny.decoded_video(count=2)
    head = stock.model.lm_head.weight.data
    head *= 8
    head[1:256:2] = head[:256:2]  # each even token gets a twin
    head[256:] = 0
    plain = VideoSpecDecoder(stock.model, stock.processor, "none")
    options = {"do_sample": True, "temperature": temperature, "seed": 5, "min_new_tokens": 96, "max_new_tokens": 96}
    wanted = plain.generate(video, "Why?", **options).token_ids
    assert stats.binomtest(sum(token % 2 for token in wanted), len(wanted)).pvalue > 0.001

    random_checkpoint(plain).save(tmp_path)
    for drafting in (plain.with_drafter("block", tmp_path, draft_size=8), plain.with_drafter("self", keep_ratio=1)):
        answer = drafting.generate(video, "Why?", **options)
        assert (answer.token_ids, answer.stats.drafted_tokens > 0) == (wanted, True)
