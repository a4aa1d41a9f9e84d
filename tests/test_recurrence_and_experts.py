"""The promise for layers that are not Llama's, and that these tests would notice a state that is not rolled back."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from parallelvlm import VideoSpecDecoder
from parallelvlm.drafting import Draft
from parallelvlm.drafting.lookup import LookupDrafter
from parallelvlm.drafting.policy import DraftPolicy
from parallelvlm.engine import core
from parallelvlm.engine.sampling import gumbel, noise_key
from parallelvlm.runtime.recurrence import Recurrence, Scan

from support import tiny
from support.drafters import random_checkpoint

pytestmark = pytest.mark.families("qwen3_moe", "qwen3_5", "qwen3_5_moe")
VIDEO, SEED = tiny.decoded_video(count=4), 7
LONG = {"max_new_tokens": 12, "min_new_tokens": 12}
SAMPLED = {"do_sample": True, "seed": SEED, "top_k": 0}
ASKED = [("What happens to the ball?", False), ("What happens to the grass?", True)]  # with whether it is sampled


def stock_answer(stock, question, is_sampled):
    """To sample is to pick the best after adding the seed's noise."""

    def with_noise(ids, scores):
        return scores + gumbel(noise_key(SEED, ids.shape[1]), torch.arange(scores.shape[1]))

    return stock.answer(VIDEO, question, logits_processor=[with_noise] * is_sampled, **LONG)


def requests():
    return [
        {"video": VIDEO, "question": question, **LONG, **(SAMPLED if sampled else {})} for question, sampled in ASKED
    ]


@pytest.fixture(scope="module")
def wanted(stock):
    return [stock_answer(stock, *each) for each in ASKED]


@pytest.fixture(scope="module", params=["auto", "pytorch"])
def plain(stock, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARALLELVLM_KERNELS", request.param)
        return VideoSpecDecoder.from_pretrained(stock.folder, "none", device="cpu")


def propose_trees(monkeypatch, answers):
    """`lookup` knows the next two tokens, and puts a wrong one before each and another after them."""

    def propose(self, size):
        rests = (answer[at + 1 :] for answer in answers for at, token in enumerate(answer) if token == self._text[-1])
        first, second, third, *_ = [*next(rests, []), 0, 0, 0]
        return Draft([first ^ 1, first, second ^ 1, second, third ^ 1], [0, 0, 2, 2, 4], [0.9] * 5)

    monkeypatch.setattr(LookupDrafter, "propose", propose)


@pytest.mark.parametrize("drafter", ["none", "lookup", "block", "quantized", "self", "small"])
def test_greedy_and_sampled_alone_batched_and_from_the_cache(stock, plain, wanted, drafter, tmp_path, monkeypatch):
    propose_trees(monkeypatch, wanted)
    random_checkpoint(plain).save(tmp_path)
    model = {"small": stock.model, "block": tmp_path}.get(drafter)
    keep_ratio = 0.9 if drafter == "small" else 0.3  # `self` has the target's recurrent state, so it errs less
    size = 5 if drafter == "lookup" else 2
    decoder = plain.with_drafter(drafter, model, keep_ratio=keep_ratio, draft_size=size, selector="uv")
    monkeypatch.setattr(DraftPolicy, "is_ready", True)  # or one answer could end while the other's drafter prefills
    sizes, verify = [], core.verify
    monkeypatch.setattr(core, "verify", lambda stack, batch: sizes.append(len(batch)) or verify(stack, batch))

    alone = [decoder.generate(**request) for request in requests()]
    batched = decoder.generate_batch(requests())
    answers = alone + batched
    assert [answer.token_ids for answer in answers] == wanted * 2
    assert [answer.stats.reused_tokens > answer.stats.visual_tokens for answer in answers] == [False, True, True, True]
    assert max(sizes) == 2
    drafted = sum(answer.stats.drafted_tokens for answer in answers)
    accepted = sum(answer.stats.accepted_tokens for answer in answers)
    assert drafter == "none" or accepted < drafted, "some rows are rolled back"
    assert drafter in ("none", "block") or accepted > 0


@pytest.mark.families("qwen3_5", "qwen3_5_moe")
@pytest.mark.parametrize("part", Recurrence._fields)
@pytest.mark.parametrize("kept", ["rejected guesses", "the first question"])
def test_the_tokens_differ_if_a_part_of_the_state_is_not_rolled_back(stock, wanted, part, kept, monkeypatch):
    def accept(scan, path=None, accept=Scan.accept):
        """The part is left as it is after all rows of the pass."""
        unrolled = {part: getattr(accept(copy.copy(scan)), part)}
        recurrence = accept(scan, path)
        scan.checkpoints = {length: each._replace(**unrolled) for length, each in scan.checkpoints.items()}
        return recurrence._replace(**unrolled)

    def tokens():
        if kept == "rejected guesses":
            decoder = VideoSpecDecoder(stock.model, stock.processor, "lookup", draft_size=5, prefill_cache_mb=0)
        else:
            decoder = tiny.decoder_of(stock)
            decoder.generate(VIDEO, "Why?", max_new_tokens=1)
        return [decoder.generate(**request).token_ids for request in requests()]

    monkeypatch.setenv("PARALLELVLM_KERNELS", "pytorch")
    propose_trees(monkeypatch, wanted)
    assert tokens() == wanted
    monkeypatch.setattr(Scan, "accept", accept)
    assert tokens() != wanted


@pytest.mark.families("qwen3_5")
def test_float32_vectors_in_a_16_bit_checkpoint_keep_their_values_and_widen_no_matrix(stock, tmp_path):
    """The published checkpoints are stored so."""
    weights = shutil.copytree(stock.folder, tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    wide = {
        name: each.float() * 1.001 for name, each in tensors.items() if name.endswith(("A_log", "attn.norm.weight"))
    }
    save_file(tensors | wide, weights, {"format": "pt"})
    decoder, widened = tiny.load_plain(weights.parent), tiny.Stock(weights.parent)
    target = decoder._engine.target
    assert target.model.get_input_embeddings().weight.dtype == (
        torch.float32 if target.stack.backend == "pytorch" else torch.bfloat16
    )
    assert wide and all(torch.equal(target.model.get_parameter(name), values) for name, values in wide.items())
    assert decoder.generate(VIDEO, "Why?", **LONG).token_ids == widened.answer(VIDEO, "Why?", **LONG)


@pytest.mark.families("qwen3_5")
@pytest.mark.parametrize("is_callers", [False, True])
def test_an_answer_ends_with_its_turn_though_the_checkpoint_names_only_the_end_of_text(stock, tmp_path, is_callers):
    """The smaller published checkpoints have no generation_config.json."""
    folder = shutil.copytree(stock.folder, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    end_of_turn, end_of_text = stock.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = end_of_text
    (folder / "config.json").write_text(json.dumps(config))
    published = tiny.Stock(folder)
    decoder = tiny.decoder_of(published) if is_callers else tiny.load_plain(folder)
    decoder._engine.target.model.generation_config.sequence_bias = [[[end_of_turn], 99.0]]

    answer = decoder.generate(VIDEO, "Why?", max_new_tokens=5)
    assert (answer.token_ids, answer.finish_reason) == ([end_of_turn], "stop")
    chosen = decoder.generate(VIDEO, "Why?", choices=["red"], chat_template_kwargs={"enable_thinking": False})
    assert chosen.token_ids[-1] == end_of_turn
    assert published.model.generation_config.eos_token_id == end_of_text
