"""What each of two processes on the same cores keeps of its speed alone.

python -m parallelvlm.eval.sharing [--model MODEL] [--repeats 5]
"""

import argparse
import time
from contextlib import ExitStack, suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from statistics import median

from parallelvlm.eval.tables import table
from parallelvlm.options import DEFAULT_MODEL

SECONDS = 4


def serve(pipe: Connection, model: str, drafter: str) -> None:
    """Decodes for a while each time that it is told to, and sends back its tokens a second. None ends it."""
    from parallelvlm import VideoSpecDecoder, load_video
    from parallelvlm.kernels.cpu import threads
    from parallelvlm.video.render import sample_clip

    decoder, video = VideoSpecDecoder.from_pretrained(model, drafter, device="cpu"), load_video(sample_clip(), 1)
    adaptive = threads.CROWDED
    while waiting := pipe.recv():
        threads.CROWDED = 1 if waiting == "always spinning" else adaptive
        with decoder.stream(video, "Describe this video in detail.", min_new_tokens=999, max_new_tokens=999) as stream:
            next(stream)
            end = time.monotonic() + SECONDS
            while time.monotonic() < end and next(stream, None) is not None:
                pass
        time.sleep(threads.PASSIVE_SECONDS)
        pipe.send(stream.answer.stats.tokens_per_second)


def stop(process: BaseProcess, pipe: Connection) -> None:
    """A process that is terminated leaves its semaphores behind, so it is asked first."""
    with suppress(OSError):
        pipe.send(None)
    process.join(3 * SECONDS)
    process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, context, pipes = parser.parse_args(), get_context("spawn"), list[Connection]()

    def speeds(waiting: str, count: int) -> list[float]:
        for pipe in pipes[:count]:
            pipe.send(waiting)
        return [pipe.recv() for pipe in pipes[:count]]

    runs = {waiting: {count: list[float]() for count in (1, 2)} for waiting in ("always spinning", "adaptive")}
    with ExitStack() as running:
        for _ in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, arguments.model, arguments.drafter))
            process.start()
            running.callback(stop, process, ours)
            theirs.close()
            pipes.append(ours)
        speeds("adaptive", 2)  # loads the models and encodes the frame
        for _ in range(arguments.repeats):
            for count in (1, 2):
                for waiting, own in runs.items():
                    own[count] += speeds(waiting, count)
    rows = (
        [waiting, f"{median(own[1]):.1f}", *(f"{pick(own[2]) / median(own[1]):.0%}" for pick in (min, median, max))]
        for waiting, own in runs.items()
    )
    print(table(["threads wait by", "tokens/s alone", "kept, least", "median", "most"], rows))


if __name__ == "__main__":
    main()
