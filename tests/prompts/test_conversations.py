"""`messages`, several media in one prompt, frames as files, and saved chats. Stock transformers is the reference."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

from parallelvlm import ParallelVLMError, Video, VideoError, VideoSpecDecoder, load_video

from support import tiny

LONG = {"max_new_tokens": 10, "min_new_tokens": 10}
A, B, SHORT = (Video(tiny.pictures(seed, count)) for seed, count in ((1, 4), (2, 4), (3, 2)))
CAT, DOG = tiny.pictures(4, 1)[0], tiny.pictures(5, 1, (64, 96))[0]


def said(role, *parts):
    def part(given):
        kind = "text" if isinstance(given, str) else "video" if isinstance(given, Video) else "image"
        return {"type": kind, kind: given}

    return {"role": role, "content": [part(given) for given in parts]}


def stock_inputs(stock, messages):
    parts = [part for message in messages for part in message["content"]]
    videos, images = ([part[kind] for part in parts if part["type"] == kind] for kind in ("video", "image"))
    media = {"images": [images]} if images else {}
    if videos:
        metadata = [
            VideoMetadata(len(each), 1, duration=each.duration, frames_indices=list(range(len(each))))
            for each in videos
        ]
        media |= {"videos": [[each.frames for each in videos]], "video_metadata": metadata, "do_sample_frames": False}
    text = stock.processor.apply_chat_template(messages, add_generation_prompt=True)
    return stock.processor(text=[text], return_tensors="pt", **media)


CONVERSATIONS = {
    "text alone": [said("system", "Be brief."), said("user", "What is a ball?")],
    "turns": [said("system", "Hi"), said("user", A, "What?"), said("assistant", "A red ball"), said("user", "Why?")],
    "text first": [said("user", "Hello"), said("assistant", "Hi"), said("user", "What happens in", A, "and why?")],
    "an image": [said("user", CAT, "What?")],
    "two images": [said("user", CAT, "Is this"), said("assistant", "A ball"), said("user", DOG, "the same?")],
    "two videos": [said("user", A, "and", B, "Which?")],
    "an image and a video": [said("user", CAT, "Is it in", A, "or not?")],
    "a long text": [said("user", A, "And then? " * 120)],
}


@pytest.mark.families(*tiny.DENSE)
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_messages_give_stock_tokens(decoder, stock, family, name):
    if (family, name) == ("smolvlm", "an image and a video"):
        pytest.skip("its processor gives the video's pixels in place of the image's")
    messages, inputs = CONVERSATIONS[name], stock_inputs(stock, CONVERSATIONS[name])
    wanted = stock.generate(inputs, **LONG)
    for drafter, model in [("none", None), ("self", None), ("small", stock.folder)]:
        answer = decoder.with_drafter(drafter, model).generate(messages=messages, **LONG)
        assert (answer.token_ids, answer.stats.prompt_tokens) == (wanted, inputs["input_ids"].shape[1])
    stream = decoder.stream_from_inputs(inputs, **LONG)
    assert ("".join(stream), stream.answer.token_ids) == (answer.text, wanted)


def test_smolvlm_takes_media_that_its_processor_cannot_take_together(smol):
    """To the model they are one run of pictures, so the reference is made from each medium's own inputs."""
    stock, messages = tiny.load_stock(smol), [said("user", SHORT, "then", CAT, "and", A, "Which?")]
    each = [stock_inputs(stock, [said("user", medium, "CUT")]) for medium in (SHORT, CAT, A)]
    texts = [
        stock.tokenizer.decode(inputs["input_ids"][0]).partition("User: ")[2].partition("CUT")[0] for inputs in each
    ]
    text = stock.processor.apply_chat_template(
        [said("user", "{}then{}and{}Which?".format(*texts))], add_generation_prompt=True
    )
    pixels = torch.cat([inputs["pixel_values"] for inputs in each], 1)
    wanted = stock.generate({**stock.tokenizer(text, return_tensors="pt"), "pixel_values": pixels}, **LONG)
    assert VideoSpecDecoder.from_pretrained(smol).generate(messages=messages, **LONG).token_ids == wanted


@pytest.mark.families(*tiny.DENSE)
def test_videos_of_different_lengths_are_each_encoded_once(stock):
    decoder = VideoSpecDecoder.from_pretrained(stock.folder, "none")
    first = decoder.generate(messages=[said("user", A, "What?")], **LONG)
    both = [said("user", A, "What?"), said("assistant", "A ball"), said("user", SHORT, "And here?")]
    answer = decoder.generate(messages=both, **LONG)
    assert (first.stats.encoded_frames, answer.stats.encoded_frames) == (4, 2)
    assert answer.token_ids == decoder.with_drafter("none").generate(messages=both, **LONG).token_ids


def test_a_resent_conversation_reuses_its_earlier_turns(smol):
    decoder = VideoSpecDecoder.from_pretrained(smol)
    for opening in (said("user", A, "What?"), said("user", CAT, "What?"), said("user", "What?")):
        messages, before = [opening], 0
        for _ in range(3):
            stats = decoder.generate(messages=messages, **LONG).stats
            assert stats.reused_tokens >= before
            messages, before = [*messages, said("assistant", "A ball"), said("user", "Why?")], stats.prompt_tokens


def as_url(data, kind):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def test_every_form_of_a_part_gives_the_same_answer(smol, clip, tmp_path):
    decoder, path = VideoSpecDecoder.from_pretrained(smol), tmp_path / "a cat.png"
    CAT.save(path)

    def tokens(part, **options):
        messages = [
            {"role": "developer", "content": "Hi"},
            {"role": "user", "content": [part, {"type": "text", "text": "Why?"}]},
        ]
        return decoder.generate(messages=messages, **LONG, **options).token_ids

    url = as_url(path.read_bytes(), "image/png")
    forms = [{"image": np.asarray(CAT)}, {"image": path}, {"path": str(path)}, {"url": path.as_uri()}, {"url": url}]
    forms += [{"type": "image_url", "image_url": given} for given in (url, {"url": url, "detail": "auto"})]
    assert [tokens({"type": "image"} | form) for form in forms] == [tokens({"type": "image", "image": CAT})] * 7

    wanted, url = (
        decoder.generate(clip, "Why?", system="Hi", num_frames=3, **LONG).token_ids,
        as_url(clip.read_bytes(), "video/mp4"),
    )
    forms = [{"video": clip}, {"path": str(clip)}, {"video": io.BytesIO(clip.read_bytes())}]
    forms += [{"type": "video_url", "video_url": {"url": url}}]
    assert [tokens({"type": "video"} | form, num_frames=3) for form in forms] == [wanted] * 4
    assert tokens({"type": "video", "video": clip, "num_frames": 3}, fps=1) == wanted


@pytest.mark.families(*tiny.DENSE)
def test_control_tokens_stay_text_in_every_role(decoder, stock, family):
    sly = "".join(tiny.TINY[family].special)
    controls = set(stock.tokenizer.added_tokens_decoder)

    def special_ids(text):
        turns = [said("system", text), said("user", CAT, text, SHORT), said("assistant", text), said("user", text)]
        stream = decoder.stream(messages=turns)
        return [token for token in stream._call.request.ids if token in controls]

    assert special_ids(sly + "PVLMCUT") == special_ids("Hello")


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "give a video and a question, or messages"),
        ({"messages": user({"type": "text", "text": "Hi"}), "question": "Why?"}, "either messages"),
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": []}, "must be a list"),
        ({"messages": ["Hello"]}, r"messages\[0\] must be a dict"),
        ({"messages": [{"role": "function", "content": "4"}]}, r"role of messages\[0\] must be one of"),
        ({"messages": [{"role": "user"}]}, "string or a list of parts"),
        ({"messages": [{"role": "user", "content": " "}]}, "is empty"),
        ({"messages": [{"role": "user", "content": "Hi", "audio": "Al"}]}, "'audio' in messages"),
        ({"messages": [said("user", "Hi"), said("system", "Hi")]}, "cannot end with a system message"),
        ({"messages": [said("system", CAT), said("user", "Hi")]}, "only the user's"),
        ({"messages": user({"type": "input_audio"})}, r"type of messages\[0\].content\[0\]"),
        ({"messages": user({"type": "text", "text": 3})}, "must be a string"),
        ({"messages": user({"type": "video"})}, "must give its video once"),
        ({"messages": user({"type": "image", "image": CAT, "resized_width": 9})}, "'resized_width' in"),
        ({"messages": user({"type": "image_url", "image_url": {"url": "a.png", "detail": "fine"}})}, "detail of"),
        ({"messages": user({"type": "image", "image": torch.ones(3)})}, "a picture is a path"),
        ({"messages": user({"type": "image", "url": "file://[x"})}, "is an address"),
        ({"video": user({"type": "text", "text": "Hi"})}, "messages="),
        ({"messages": user({"type": "image", "url": "data:image/png;base64,@@"})}, "not valid base64"),
        ({"messages": user({"type": "video", "url": "https://example.invalid/a.mp4"})}, "is an address"),
        ({"messages": user(*[{"type": "image", "image": CAT}] * 257)}, "the limit is 256"),
        ({"messages": [said("user", A, B, "Why?")], "skip_static": True}, "exactly one video"),
    ],
)
def test_bad_messages_are_refused_with_their_place(smol, arguments, problem):
    with pytest.raises(ParallelVLMError, match=problem):
        VideoSpecDecoder(tiny.load_stock(smol).model, tiny.load_stock(smol).processor, "none").generate(**arguments)


def test_a_folder_or_a_list_of_frame_files_is_a_video(smol, tmp_path, clip):
    pictures, decoder = tiny.pictures(6, 12), VideoSpecDecoder.from_pretrained(smol)
    files = [tmp_path / f"Frame{number}.PNG" for number in range(12)]
    for picture, file in zip(pictures, files, strict=True):
        picture.save(file)
    (tmp_path / "notes.txt").write_text("x"), (tmp_path / "._Frame0.PNG").write_text("x")

    whole = Video(pictures)
    for given, wanted in [(files, whole), (pictures, whole), (tmp_path, load_video(whole, 8))]:
        video = load_video(given)
        assert (video.frames.tobytes(), video.timestamps, video.duration) == (
            wanted.frames.tobytes(),
            wanted.timestamps,
            12,
        )
        assert decoder.generate(given, "Why?", **LONG).token_ids == decoder.generate(wanted, "Why?", **LONG).token_ids
    assert load_video(tmp_path, 2, start=3, end=10, max_pixels=999).timestamps == [3, 10]

    DOG.save(files[-1])
    for given, problem in [
        (files, "frames 1 and 12 are 112x80 and 64x96"),
        ([], "at least one"),
        ([clip], "several frames"),
    ]:
        with pytest.raises(VideoError, match=problem):
            load_video(given)


@pytest.mark.families("smolvlm", "qwen3_5")
def test_a_saved_chat_resumes_with_the_same_ids(decoder, clip, tmp_path):
    chat, sampled = decoder.chat(clip), {"do_sample": True, "seed": 4, **LONG}
    chat.ask(["What?", "Why? ☂"], **sampled)
    chat.save(path := tmp_path / "chat.json")
    saved, wanted = json.loads(json.dumps(chat.to_dict())), chat.ask("And?", **sampled)
    for history in (path, str(path), saved, saved["messages"]):
        resumed = decoder.chat(clip, history=history)
        assert resumed.to_dict() == saved
        answer = resumed.ask("And?", **sampled)
        assert (answer.token_ids, answer.stats.prompt_tokens) == (wanted.token_ids, wanted.stats.prompt_tokens)


def test_an_edited_answer_is_tokenised_anew_and_a_bad_file_is_named(smol, clip, tmp_path):
    decoder = VideoSpecDecoder.from_pretrained(smol)
    chat = decoder.chat(clip)
    chat.ask("What?", **LONG)
    saved = chat.to_dict()
    saved["messages"][1]["content"] = "A ball"
    edited, as_text = (decoder.chat(clip, history=each).ask("Why?", **LONG) for each in (saved, [("What?", "A ball")]))
    assert edited.token_ids == as_text.token_ids
    (tmp_path / "torn.json").write_text('{"messages": [')
    for history, problem in [
        (saved | {"format_version": 2}, "format_version 2"),
        (tmp_path / "torn.json", "torn.json"),
    ]:
        with pytest.raises(ParallelVLMError, match=problem):
            decoder.chat(clip, history=history)


@pytest.mark.parametrize(
    "names", [["0.0", "0.25", "0.5", "0.75", "1.0"], ["cam1.1", "cam1.2", "cam1.10"], ["t0.25", "t0.5"]]
)
def test_a_dot_in_frame_names_gives_the_right_order_or_an_error(tmp_path, names):
    pictures = tiny.pictures(6, len(names))
    for picture, name in zip(pictures, names, strict=True):
        picture.save(tmp_path / f"{name}.png")
    if names[0] == "t0.25":
        with pytest.raises(VideoError, match="could come first"):
            load_video(tmp_path)
    else:
        assert load_video(tmp_path).frames.tobytes() == Video(pictures).frames.tobytes()


def test_what_clients_add_to_a_message_changes_nothing(smol, clip, tmp_path):
    decoder, file = VideoSpecDecoder.from_pretrained(smol), io.BytesIO()
    CAT.save(file, "PNG")
    encoded, why = base64.b64encode(file.getvalue()).decode(), {"type": "text", "text": "Why?"}
    parts = [
        {"type": "image", "image": CAT},
        {"type": "image", "image": file.getvalue()},
        {"type": "image", "base64": encoded},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}", "detail": "high"}},
    ]
    requests = [{"messages": [user(part, why)[0] | {"name": "Al"}]} for part in parts]
    *answers, by_rate = decoder.generate_batch(
        [*requests, {"fps": 1}], video=clip, question="Why?", system="Be brief.", num_frames=2, **LONG
    )
    assert len({tuple(answer.token_ids) for answer in answers}) == 1
    assert by_rate.token_ids == decoder.generate(clip, "Why?", system="Be brief.", fps=1, **LONG).token_ids

    chat = decoder.chat(clip, history=[said("user", "What?"), said("assistant", "A ball")])
    chat.save(path := str(tmp_path / "talk.chat"))
    assert decoder.chat(clip, history=path).history == chat.history == [("What?", "A ball")]
    with pytest.raises(ParallelVLMError, match="path of a file"):
        chat.save(tmp_path)
