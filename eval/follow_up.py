"""How much sooner a later question about a video starts than the first.

python -m parallelvlm.eval.follow_up VIDEO
"""

import argparse

from parallelvlm import Video, VideoSpecDecoder, load_video
from parallelvlm.eval.tables import table
from parallelvlm.options import DEFAULT_MODEL, QUESTION


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--num-frames", type=int, default=8)
    arguments = parser.parse_args()
    decoder, video = (
        VideoSpecDecoder.from_pretrained(arguments.model),
        load_video(arguments.video, arguments.num_frames),
    )
    decoder.generate(Video(video.frames[:1]), QUESTION, max_new_tokens=2)  # warms up

    chat, later = decoder.with_drafter("auto").chat(video), "What colours stand out the most?"
    pairs = {"a chat": [chat.ask(question) for question in (QUESTION, later)]}
    decoder = decoder.with_drafter("auto")  # each of the two starts with no frame encoded
    pairs["two calls of generate"] = [decoder.generate(video, question) for question in (QUESTION, later)]
    seconds = {name: [answer.stats.first_token_seconds for answer in pair] for name, pair in pairs.items()}
    rows = (
        [name, f"{first:.2f}", f"{second:.3f}", f"{first / second:.0f}x"] for name, (first, second) in seconds.items()
    )
    print(table(["first token", "first question, s", "second, s", "sooner"], rows))


if __name__ == "__main__":
    main()
