"""What other tools' users put in their messages: a begun answer, qwen-vl-utils' keys and a processor's settings."""

import pytest
import qwen_vl_utils.vision_process as qwen
import torch
from transformers.video_utils import VideoMetadata

from parallelvlm import ParallelVLMError, VideoSpecDecoder, load_video

from support import tiny

SHORT = {"max_new_tokens": 8, "min_new_tokens": 8}


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]


def test_a_last_message_of_the_assistants_is_continued(stock, decoder):
    messages = [*asking(), {"role": "assistant", "content": [{"type": "text", "text": "A red"}]}]
    text = stock.processor.apply_chat_template(messages, continue_final_message=True)
    wanted = stock.generate(stock.processor(text=[text], return_tensors="pt"), **SHORT)
    answer = decoder.generate(messages=messages, **SHORT)
    assert text.endswith("A red") and (answer.token_ids, answer.reasoning) == (wanted, None)
    unbegun = [*asking(), {"role": "assistant", "content": ""}]
    assert decoder.generate(messages=unbegun, **SHORT).text == decoder.generate(messages=asking(), **SHORT).text
    with pytest.raises(ParallelVLMError, match="hold for a whole answer"):
        decoder.generate(messages=messages, json_schema={})


def test_other_names_for_the_same_settings(decoder, clip):
    def times(**part):
        return decoder.generate(messages=asking(part), max_new_tokens=1).frame_times

    assert times(video=clip, nframes=4, video_start=2, video_end=8) == [2, 4, 6, 8]
    assert times(type="video", video=tiny.pictures(1, 4), sample_fps=4) == [0, 0.25, 0.5, 0.75]
    with pytest.raises(ParallelVLMError, match="both nframes and num_frames"):
        times(video=clip, nframes=4, num_frames=6)


@pytest.mark.families("qwen2_5", "qwen3")
@pytest.mark.parametrize("bounds", [(256, 2048), (256, 6000), (9000, 12_000), (None, 500)])
def test_pixel_bounds_size_a_video_as_qwen_vl_utils_does(checkpoint, family, clip, bounds, monkeypatch):
    settings = {name: pixels for name, pixels in zip(("min_pixels", "total_pixels"), bounds, strict=True) if pixels}
    stock, frames = tiny.Stock(checkpoint(family)), load_video(clip, 4)
    stock.processor.video_processor.size["longest_edge"] = 10**7  # as the published ones leave it to the script
    pixels = torch.tensor(frames.frames).permute(0, 3, 1, 2)
    monkeypatch.setattr(qwen, "get_video_reader_backend", lambda: "given")
    monkeypatch.setitem(qwen.VIDEO_READER_BACKENDS, "given", lambda _: (pixels, {}, 1))
    resized = qwen.fetch_video({"video": "clip", **settings}, image_patch_size=8).byte().permute(0, 2, 3, 1).numpy()
    wanted = stock.answer(type(frames)(resized, frames.timestamps, frames.duration), "Why?", **SHORT)
    answer = tiny.decoder_of(stock).generate(messages=asking({"video": clip, "nframes": 4, **settings}), **SHORT)
    assert answer.token_ids == wanted
    assert answer.stats.visual_tokens == 2 * resized.shape[1] * resized.shape[2] // 16**2


@pytest.mark.families("qwen3")
def test_min_pixels_enlarges_an_image(stock, decoder):
    picture = tiny.pictures(1, 1, (40, 32))[0]
    text = stock.processor.apply_chat_template(asking({"type": "image"}), add_generation_prompt=True)
    size = {"shortest_edge": 4000, "longest_edge": 6000}
    wanted = stock.generate(stock.processor(text=[text], images=[picture], size=size, return_tensors="pt"), **SHORT)
    asked = [
        decoder.generate(messages=asking({"image": picture, **more}), **SHORT) for more in ({"min_pixels": 4000}, {})
    ]
    assert asked[0].token_ids == wanted != asked[1].token_ids


@pytest.mark.families("qwen3")
@pytest.mark.parametrize(
    "settings",
    [
        {"fps": 0.5, "do_sample_frames": True},
        {"num_frames": 6},
        {"fps": 1, "size": {"shortest_edge": 256, "longest_edge": 60_000}},
    ],
)
def test_a_processors_settings_give_its_own_tokens_and_share_no_cache(stock, clip, settings):
    whole, decoder = load_video(clip, 24), VideoSpecDecoder(stock.model, stock.processor, "none")
    text = stock.processor.apply_chat_template(asking({"type": "video"}), add_generation_prompt=True)
    given = {"fps": None, "do_sample_frames": True, "video_metadata": [VideoMetadata(24, 2, duration=12)]} | settings
    wanted = stock.generate(stock.processor(text=[text], videos=[whole.frames], return_tensors="pt", **given), **SHORT)
    usual = decoder.generate(clip, "Why?", **SHORT)
    assert decoder.generate(clip, "Why?", mm_processor_kwargs=settings, **SHORT).token_ids == wanted != usual.token_ids
    assert decoder.generate(clip, "Why?", **SHORT).token_ids == usual.token_ids


@pytest.mark.families("smolvlm", "llava", "qwen2_5")
def test_every_family_takes_a_rate_and_names_what_it_cannot_take(decoder, clip):
    def count(**settings):
        return len(decoder.generate(clip, "Why?", mm_processor_kwargs=settings, max_new_tokens=1).frame_times)

    assert (count(fps=[0.5]), count(fps=0.5, do_sample_frames=False)) == (6, count())
    assert 1 <= count(fps=0.001) <= 4
    for wrong, problem in (({"do_resize": False}, "'do_resize' in mm"), ({"fps": 0}, r"kwargs\.fps")):
        with pytest.raises(ParallelVLMError, match=problem):
            count(**wrong)
    if "Qwen" in decoder.family:
        assert count(min_frames=1, fps=0.01) == count(max_frames=1) == 2
    else:
        with pytest.raises(ParallelVLMError, match="cannot set a size"):
            count(max_pixels=1000)
