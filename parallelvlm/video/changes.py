"""Cuts a video into stretches that stand still and stretches that move, decoding as little of it as it can.

1. A survey looks at two seconds in each of a few places. It finds the noise, any insets, and where there is motion.
2. The keyframes are compared, except amid motion. With the packets' sizes, that settles most gaps between them.
3. The other gaps are decoded, and compared once a second.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from parallelvlm.options import FrameOptions
from parallelvlm.video.all_frames import AllFrames
from parallelvlm.video.difference import PIXELS, Difference
from parallelvlm.video.file import Packets, Reindexed, VideoFile
from parallelvlm.video.frames import SLACK, nearest, within
from parallelvlm.video.sequence import Picture

PLACES, PLACE_SECONDS = 32, 2  # of the survey
KEYFRAME_SECONDS = 2  # keyframes that are closer together than this are not all looked at
HIDDEN_SECONDS = 3  # nothing that lasts this long may go unseen between two keyframes that show the same
HELD_SECONDS = 2  # a frame that stays on screen for this long is a still by itself
STILL_SECONDS = 0.5  # the least
PAUSE_SECONDS = 1.5  # the least, for a still that may be only a pause
TRANSITION_SECONDS = 3.5  # the most, from the last look at one still to the first look at the next
LARGE = 0.005  # of the picture. A pointer or a distant figure changes less, and a new slide more
SPIKE, SPIKE_BYTES = 1.5, 64  # a packet stands out if it is this many times the usual peak, and this much more
KEYFRAME_RATIO = 4  # packets tell nothing unless a whole picture costs this many times the usual peak
AROUND = 2  # near motion, a gap is taken for footage if it changes, and so many on each side of it do
LULL = 3  # motion has paused if two seconds each take this many times fewer bytes than usual

# A step from one look to the next is written as a letter, so that a pattern can find the stretches.
SAME, SLIGHT, MUCH = ".", "s", "M"
FOOTAGE = "F"  # a longer step, over motion that was not decoded
CUT_AMID_SLIGHT_MOTION = re.compile(r"(?<=ss)MM?(?=ss)")  # as when slides change under a moving pointer


class Stretch(NamedTuple):
    start: float  # the times of its first and last frames
    end: float
    is_still: bool
    change: float = 1.0  # of a still: the share of the picture that differs in the next still


class Step(NamedTuple):
    first: int  # frame numbers
    last: int
    kind: str
    from_last_still: float = 0.0  # for a step in a still: how much that differs from the still before


def early_scan_key(options: FrameOptions) -> Hashable:
    """Under it, a file's `findings` may have a function that waits for a scan which has been begun elsewhere."""
    return "early scan", options.time_range


def find_stretches(frames: AllFrames, options: FrameOptions) -> list[Stretch]:
    """Those from `start` to `end`, in order. The transitions between stills are left out."""
    early = frames.findings.get(early_scan_key(options)) if isinstance(frames, VideoFile) else None
    if early and (found := early()):
        return list(found)
    while True:
        try:
            return _Scan(frames, options).stretches()
        except Reindexed:
            continue


class _Scan:
    def __init__(self, frames: AllFrames, options: FrameOptions) -> None:
        self._frames, self._times = frames, frames.times
        inside = within(self._times, FrameOptions(start=options.start, end=options.end), frames.duration)
        self._first, self._last = int(inside[0]), int(inside[-1])
        self._held = np.diff(self._times, append=min(frames.duration, max(options.time_range[1], self._times[-1])))
        self._long_hold = max(HELD_SECONDS, 1.5 * self._held[inside].min())  # in a time-lapse, no frame is a still
        self._surveyed: dict[int, Picture] = {}

    def stretches(self) -> list[Stretch]:
        if self._first == self._last:
            time = float(self._times[self._first])
            return [Stretch(time, time, is_still=True)]
        places = self._places()
        numbers = sorted({number for place in places for number in place})
        self._surveyed = dict(zip(numbers, self._pictures(numbers), strict=True))
        pairs = [[(self._surveyed[one], self._surveyed[other]) for one, other in pairwise(place)] for place in places]
        self._difference = Difference([pair for own in pairs for pair in own])
        gaps = [Step(self._first, self._last, "")]
        if packets := self._frames.packets:
            moves = [all(self._difference(*pair) >= LARGE for pair in own) for own in pairs]
            gaps = self._gaps(packets, [place[0] for place in places], moves)
        return list(_stretches(list(self._steps(gaps)), self._times))

    def _seconds(self, first: int, last: int) -> float:
        return float(self._times[last] - self._times[first])

    def _each_second(self, first: int, last: int) -> list[int]:
        """The frames on screen about once a second, with both ends."""
        count = min(max(round(self._seconds(first, last)), 1), 1 << 20)
        wanted = np.linspace(self._times[first], self._times[last], count + 1)
        shown = self._times.searchsorted(wanted + SLACK, "right") - 1
        return sorted({first, *shown.clip(first, last).tolist(), last})

    def _pictures(self, numbers: Sequence[int]) -> Iterator[Picture]:
        known = self._surveyed
        with closing(self._frames.scan([number for number in numbers if number not in known], PIXELS)) as unknown:
            for number in numbers:
                yield known[number] if number in known else next(unknown)

    def _places(self) -> list[list[int]]:
        """The frames of each place of the survey. A place begins at a keyframe if there is one just before it."""
        seconds, packets = self._seconds(self._first, self._last), self._frames.packets
        count = int(np.clip(seconds // PLACE_SECONDS, 1, PLACES))
        spacing = seconds / count
        starts = self._times[self._first] + spacing * np.arange(count) + max(spacing - PLACE_SECONDS, 0) / 2
        places = []
        for first in dict.fromkeys(np.clip(nearest(self._times, starts), self._first, self._last - 1).tolist()):
            earlier = packets.keyframes[packets.keyframes <= first] if packets else []
            if len(earlier) and earlier[-1] >= self._first and self._seconds(earlier[-1], first) < spacing / 2:
                first = int(earlier[-1])
            (last,) = nearest(self._times, [self._times[first] + PLACE_SECONDS])
            places.append(self._each_second(first, min(max(last, first + 1), self._last)))
        return places

    def _gaps(self, packets: Packets, places: list[int], moves: list[bool]) -> list[Step]:
        """From the first frame to the last, with no kind where only decoding can tell. `moves` is for each place."""
        edges, moving = {self._first, self._last}, set[int]()
        spans = pairwise([self._first, *places, self._last])
        for (first, last), sides in zip(spans, pairwise([moves[0], *moves, moves[-1]]), strict=True):
            if all(sides) and first < last and not self._has_lull(packets, first, last):
                edges |= {first, last}
                moving.add(first)
            else:
                edges.update(self._keyframes(packets, first, last))
        numbers = sorted(edges)
        settled = {last for first, last in pairwise(numbers) if first in moving} & moving
        differs = dict(self._differing([number for number in numbers if number not in settled]))
        changed = [first in moving or differs[last] for first, last in pairwise(numbers)]

        gaps = []
        for at, (first, last) in enumerate(pairwise(numbers)):
            start, stop = np.searchsorted(places, [first, last]).tolist()  # the places in this gap
            is_near_motion = all(moves[start:stop]) and any(moves[max(start - 1, 0) : stop + 1])
            is_amid_motion = is_near_motion and sum(changed[max(at - AROUND, 0) : at + AROUND + 1]) > 2 * AROUND
            if first in moving or (is_amid_motion and not self._has_lull(packets, first, last)):
                gaps.append(Step(first, last, FOOTAGE))
            else:
                gaps.append(Step(first, last, SAME * (not changed[at] and self._is_quiet(packets, first, last))))
        return gaps

    def _keyframes(self, packets: Packets, first: int, last: int) -> Iterator[int]:
        previous = None
        for number in packets.keyframes[(first <= packets.keyframes) & (packets.keyframes < last)].tolist():
            if previous is None or self._seconds(previous, number) > KEYFRAME_SECONDS - 0.1:
                yield (previous := number)

    def _differing(self, numbers: list[int]) -> Iterator[tuple[int, bool]]:
        """Each is compared with the last one that differed, so that a slow drift adds up."""
        anchor = None
        for number, picture in zip(numbers, self._pictures(numbers), strict=True):
            differs = anchor is None or self._difference(anchor, picture) > 0
            anchor = picture if differs else anchor
            yield number, differs

    def _by_second(self, combine: np.ufunc, sizes: NDArray[np.int64], first: int, last: int) -> NDArray[np.int64]:
        """The sizes of the packets between two frames, by the second."""
        starts = np.array(self._each_second(first + 1, last)[:-1]) - (first + 1)
        return np.asarray(combine.reduceat(sizes[first + 1 : last], starts))

    def _is_quiet(self, packets: Packets, first: int, last: int) -> bool:
        """Whether nothing came and went between two frames that show the same."""
        if last == first + 1 or self._seconds(first, last) <= HIDDEN_SECONDS:
            return True
        peaks = self._by_second(np.maximum, packets.sizes, first, last)
        usual = np.median(peaks)
        would_show = packets.sizes[first] >= KEYFRAME_RATIO * usual  # it does not at a tight constant bitrate
        return bool(would_show and peaks.max() <= SPIKE * usual + SPIKE_BYTES)

    def _has_lull(self, packets: Packets, first: int, last: int) -> bool:
        if last == first + 1:
            return self._seconds(first, last) >= self._long_hold
        if self._held[first:last].max() >= self._long_hold:
            return True
        totals = self._by_second(np.add, packets.sizes_of_changes, first, last)
        is_low = LULL * totals < np.quantile(totals, 0.75)
        return bool((is_low[1:] & is_low[:-1]).any())

    def _steps(self, gaps: list[Step]) -> Iterator[Step]:
        """The gaps that are settled, and a step for each second of the others."""
        planned: list[Step] = []
        for kind, group in groupby(gaps, lambda gap: gap.kind):
            run = list(group)
            first, last = run[0].first, run[-1].last
            numbers = [first, last] if kind else self._each_second(first, last)
            planned += [Step(one, other, kind) for one, other in pairwise(numbers)]

        pictures = self._pictures([self._first, *(step.last for step in planned)])
        anchor, last_still, from_last_still = next(pictures), None, 1.0

        def still(first: int, last: int) -> Step:
            nonlocal last_still, from_last_still
            if last_still is not anchor:
                from_last_still = 1.0 if last_still is None else self._difference(last_still, anchor)
                last_still = anchor
            return Step(first, last, SAME, from_last_still)

        for step, picture in zip(planned, pictures, strict=True):
            change = self._difference(anchor, picture)
            if step.kind == SAME or not (step.kind or change):
                yield still(step.first, step.last)
                continue
            if self._held[step.first] >= self._long_hold:
                yield still(step.first, step.first)
            yield step._replace(kind=step.kind or (MUCH if change >= LARGE else SLIGHT))
            anchor = picture
        if self._held[self._last] >= self._long_hold:
            yield still(self._last, self._last)


def _runs(steps: Iterable[Step]) -> list[list[Step]]:
    """The runs of steps with no change and of steps with some, in turn."""
    return [list(run) for _, run in groupby(steps, lambda step: step.kind == SAME)]


def _stretches(steps: list[Step], times: NDArray[np.float64]) -> Iterator[Stretch]:
    runs = _runs(_without_pauses(_runs(steps), times))
    for at, run in enumerate(runs):
        first, last = run[0].first, run[-1].last
        if run[0].kind == SAME:
            change = (
                max(step.from_last_still for step in [*runs[at + 1], runs[at + 2][0]]) if at + 2 < len(runs) else 1.0
            )
            yield Stretch(float(times[first]), float(times[last]), True, change)
            continue
        follows_still, precedes_still = at > 0, at + 1 < len(runs)
        if follows_still and precedes_still:
            since = times[min(first + 1, last)] if runs[at - 1][-1].first == first else times[first]  # after a hold
            is_transition = times[last] - since <= TRANSITION_SECONDS and runs[at + 1][0].from_last_still > 0
        else:
            is_transition = len(runs) > 1 and len(run) == 1 and times[last] - times[first] < HELD_SECONDS
        if not is_transition:
            yield from _moving(run, times, follows_still, precedes_still)


def _without_pauses(runs: list[list[Step]], times: NDArray[np.float64]) -> Iterator[Step]:
    """A brief still is part of the motion around it, or of a transition if the picture then only grows sharper."""
    seconds = [times[run[-1].last] - times[run[0].first] for run in runs]
    for at, run in enumerate(runs):
        beside = [seconds[other] for other in (at - 1, at + 1) if 0 <= other < len(runs)]
        is_unsettled = at + 2 < len(runs) and [step.kind for step in runs[at + 1]] == [SLIGHT]
        is_unsettled = is_unsettled and seconds[at + 2] >= PAUSE_SECONDS
        least = PAUSE_SECONDS if is_unsettled or min(beside, default=0) > TRANSITION_SECONDS else STILL_SECONDS
        is_held = any(step.first == step.last for step in run)
        is_pause = run[0].kind == SAME and beside and seconds[at] < least and not is_held
        yield from (step._replace(kind=SLIGHT) for step in run) if is_pause else run


def _moving(run: list[Step], times: NDArray[np.float64], follows_still: bool, precedes_still: bool) -> list[Stretch]:
    """A run of steps with changes, without the frames that belong to the stills beside it."""
    numbers = [run[0].first, *(step.last for step in run)]
    cuts = [match.span() for match in CUT_AMID_SLIGHT_MOTION.finditer("".join(step.kind for step in run))]
    firsts = [numbers[0], *(numbers[stop] for _, stop in cuts)]
    lasts = [*(numbers[start] for start, _ in cuts), numbers[-1]]
    if follows_still:
        firsts[0] = numbers[1] if _is_brief(run[0], times) else numbers[0] + 1
    if precedes_still:
        lasts[-1] = numbers[-2] if _is_brief(run[-1], times) else numbers[-1] - 1
    spans = zip(firsts, lasts, strict=True)
    return [Stretch(float(times[first]), float(times[last]), False) for first, last in spans if first <= last]


def _is_brief(step: Step, times: NDArray[np.float64]) -> bool:
    return bool(times[step.last] - times[step.first] < HELD_SECONDS)
