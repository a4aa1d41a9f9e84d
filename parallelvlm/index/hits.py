"""From frames and passages that match a query to ranked stretches of video. It needs no store.

Every match is scored in log-odds of being what was asked for. Ranks would not do, since the best of many poor
passages would tie with a perfect frame.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

GAP_SECONDS = 2  # matches that are no farther apart are neighbours
MARGIN = 3  # a stretch takes in the neighbours whose log-odds are within this of its best match's, or above 0
EVEN_LOGIT = -4  # SigLIP's logit that is given even odds. Its own odds are those of being the one true caption
EVEN_SIMILARITY, SIMILARITY_SLOPE, LEAST_SIMILARITY = 0.4, 20, 0.25  # of two texts' embeddings
EVEN_COVERAGE, COVERAGE_SLOPE, LEAST_COVERAGE = 0.7, 10, 0.6  # the share of the query's words, weighted by rarity


@dataclass(frozen=True)
class Hit:
    video: str
    start: float
    end: float
    score: float  # from 0 to 1
    text: str  # what is said, if that matched; else empty
    peak: float  # the time of the best match
    probability: float | None = None  # the video model's, once it has verified the hit


class Match(NamedTuple):
    """A frame or a passage."""

    video: str
    start: float
    end: float
    log_odds: float
    text: str = ""


def frame_log_odds(logit: float) -> float:
    return logit - EVEN_LOGIT


def meaning_log_odds(similarity: float) -> float:
    return (similarity - EVEN_SIMILARITY) * SIMILARITY_SLOPE if similarity >= LEAST_SIMILARITY else -math.inf


def word_log_odds(coverage: float) -> float:
    return (coverage - EVEN_COVERAGE) * COVERAGE_SLOPE if coverage >= LEAST_COVERAGE else -math.inf


class Stretch(NamedTuple):
    """Neighbouring matches of one kind, in order of time."""

    best: Match
    matches: Sequence[Match]
    kind: int

    @property
    def start(self) -> float:
        return self.matches[0].start

    @property
    def end(self) -> float:
        return max(match.end for match in self.matches)


def _stretches(matches: Sequence[Match], kind: int) -> Iterator[Stretch]:
    """Grows one around each peak. One that runs into a better one is only its weak edge, and is dropped."""
    taken = [False] * len(matches)

    def touches(left: int) -> bool:
        return 0 <= left < len(matches) - 1 and matches[left + 1].start - matches[left].end <= GAP_SECONDS

    for peak in sorted(range(len(matches)), key=lambda number: -matches[number].log_odds):
        if taken[peak]:
            continue
        least = min(matches[peak].log_odds - MARGIN, 0)
        first = last = peak
        while touches(first - 1) and not taken[first - 1] and matches[first - 1].log_odds >= least:
            first -= 1
        while touches(last) and not taken[last + 1] and matches[last + 1].log_odds >= least:
            last += 1
        is_edge = (touches(first - 1) and taken[first - 1]) or (touches(last) and taken[last + 1])
        taken[first : last + 1] = [True] * (last + 1 - first)
        if not is_edge:
            yield Stretch(matches[peak], matches[first : last + 1], kind)


def _hit(group: Sequence[Stretch]) -> Hit:
    """Merges overlapping stretches, given best first.

    The score is the chance that the best of any one kind is right.
    """
    leader = group[0].best
    close = [stretch for stretch in group if stretch.best.log_odds >= leader.log_odds - MARGIN]
    start, end = min(stretch.start for stretch in close), max(stretch.end for stretch in close)
    best_of_kind = {stretch.kind: stretch.best.log_odds for stretch in reversed(group)}
    log_all_wrong = -sum(max(odds, 0) + math.log1p(math.exp(-abs(odds))) for odds in best_of_kind.values())
    said = {match.start: match.text for stretch in group for match in stretch.matches if match.text}
    text = " ".join(said[time] for time in sorted(said))
    return Hit(leader.video, start, end, -math.expm1(log_all_wrong), text, leader.start)


def _fused(stretches: Iterable[Stretch]) -> Iterator[Hit]:
    groups: list[tuple[float, float, list[Stretch]]] = []
    for stretch in sorted(stretches, key=lambda stretch: -stretch.best.log_odds):
        start, end = stretch.start, stretch.end
        if group := next((group for since, until, group in groups if since < end and start < until), None):
            group.append(stretch)
        else:
            groups.append((start, end, [stretch]))
    return (_hit(group) for _, _, group in groups)


def rank(*kinds: Iterable[Match]) -> list[Hit]:
    """Best first. Each argument has the matches of one way of searching, such as by frames or by words."""
    by_video: dict[str, dict[int, list[Match]]] = defaultdict(lambda: defaultdict(list))
    for kind, matches in enumerate(kinds):
        for match in matches:
            if match.log_odds > -math.inf:
                by_video[match.video][kind].append(match)
    hits: list[Hit] = []
    for own in by_video.values():
        hits += _fused(stretch for kind, matches in own.items() for stretch in _stretches(sorted(matches), kind))
    return sorted(hits, key=lambda hit: (-hit.score, hit.video, hit.start))
