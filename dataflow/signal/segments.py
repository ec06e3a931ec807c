"""Speech segments, from a detector's score for each hop of the audio.

The rules are those of silero-vad's `get_speech_timestamps`, which sees the whole clip at once. Here
each fact is given as soon as no later score can change it:

    scores    . . # # # # # . # # . . . . .          # over `threshold`, . under `end_threshold`
    speech        |---------------|
    events            ^ start             ^ end      after `min_speech`; after `min_silence`
    segment     |-------------------|     ^          with `padding`

Two segments that are closer than twice the padding meet half way. So a segment's last sample is not
known until that much has passed with no speech, or the next speech has proved long enough to count.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator, as_value, constant
from dataflow.graph.registry import register
from dataflow.graph.sample_rates import expect_rate, seconds_between_tokens
from dataflow.graph.types import ANY, Array, TokenType, declare_count
from dataflow.signal.chunks import chunk_of, declare_number, frozen, silence

_AUDIO, _SCORE = 0, 1
_HYSTERESIS, _LEAST_END_THRESHOLD = 0.15, 0.01


class SpeechEvent(NamedTuple):
    """Speech has started or ended. A start is true, so events can drive `flow.interrupt`."""

    speaking: bool
    """True for a start."""
    time: float
    """Where in the audio that was, in seconds and without padding."""

    def __bool__(self) -> bool:
        return self.speaking


class Segment(NamedTuple):
    """A stretch of speech with its padding."""

    start: float
    """In seconds from the stream's start."""
    end: float
    """In seconds from the stream's start."""
    samples: Array
    """The audio from `start` up to `end`."""


@attrs.define
class _Progress:
    """Each place is a count of samples from the stream's start."""

    scored: int = 0
    """Where the next score's hop begins."""
    start: int | None = None
    """Of the speech that is under way."""
    padded_start: int | None = None
    """Of its segment, from the moment that it is sure to give one."""
    pause: int | None = None
    """Where that speech fell silent, if it has not gone on since."""
    longest_pause: list[int] | None = None
    """The start and end of the best place so far to cut it."""
    ended: list[int] | None = None
    """The padded start and the bare end of a segment whose last sample is not yet known."""


class _HeldAudio:
    """The samples from `first` up to `end`, in the chunks that they came in."""

    def __init__(self, samples: Array, first: int) -> None:
        self._none = samples[:0]
        self._chunks = deque([samples])
        self.first, self.end = first, first + len(samples)

    def add(self, chunk: Array) -> None:
        if len(chunk):
            self._chunks.append(chunk)
            self.end += len(chunk)

    def forget_before(self, place: int) -> None:
        while self._chunks and self.first + len(self._chunks[0]) <= place:
            self.first += len(self._chunks.popleft())

    def copy(self, start: int, end: int) -> Array:
        parts, at = [self._none], self.first
        for chunk in self._chunks:
            parts.append(chunk[max(0, start - at) : max(0, end - at)])
            at += len(chunk)
        return frozen(np.concatenate(parts))


class _SpeechSegments(Behavior):
    """It takes a score only once it holds that score's samples, or the audio has ended.

    So which input it waits for depends on the tokens alone, and not on when they come.
    """

    def __init__(self, node: Node, environment: Environment) -> None:
        settings = node.attributes
        self._path = node.path
        self._rate: int = settings["rate"]
        self._hop: int = settings["hop"]
        self._padding: int = settings["padding"]
        self._min_speech: int = settings["min_speech"]
        self._min_silence: int = settings["min_silence"]
        self._min_pause: int = settings["min_pause"]
        self._cut_after = (settings["max_length"] or math.inf) - self._hop - 2 * self._padding
        self._audio = _HeldAudio(silence(chunk_of(node.inputs[_AUDIO].type), 0), 0)
        self._progress = _Progress()
        self.needs = (1,) + (0,) * (len(node.inputs) - 1)

    def ready(self, inputs: Sequence[Channel]) -> int:
        port = self._awaited(inputs)
        self.needs = (int(port == _AUDIO),) + (int(port == _SCORE),) * (len(inputs) - 1)
        most = max(1, self._unscored() // self._hop) if port == _SCORE else 1
        return min(most, len(inputs[port].tokens))

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        return [inputs[self._awaited(inputs)]]

    def _awaited(self, inputs: Sequence[Channel]) -> int:
        port, other = (_SCORE, _AUDIO) if self._unscored() >= self._hop else (_AUDIO, _SCORE)
        return other if inputs[port].closed and not inputs[port].tokens else port

    def _unscored(self) -> int:
        return self._audio.end - self._progress.scored

    def execute(self, claim: Claim) -> None:
        self._events: list[SpeechEvent] = []
        self._segments: list[Segment] = []
        claim.outputs = self._events, self._segments
        if self.busy:
            self.busy = False
            self._finish()
        elif self.needs[_AUDIO]:
            self._audio.add(claim.tokens[_AUDIO][0])
            claim.taken = claim.fired = 1
        else:
            for numbers in zip(*claim.tokens[_SCORE:], strict=False):
                self._take_score(*(float(np.asarray(each).item()) for each in numbers))
                claim.taken = claim.fired = claim.taken + 1
        del self._events, self._segments

    def flush(self) -> None:
        self.busy = self.ignores_room = True

    def abort(self) -> None:
        self.busy = False

    def export_state(self) -> dict[str, Any]:
        first = max(self._audio.first, min(self._first_needed(), self._audio.end))
        samples = self._audio.copy(first, self._audio.end)
        return {self._path: {**attrs.asdict(self._progress), "first": first, "samples": samples}}

    def load_state(self, states: dict[str, Any]) -> None:
        state = dict(states[self._path])
        self._audio = _HeldAudio(state.pop("samples"), state.pop("first"))
        self._progress = _Progress(**state)

    def _take_score(self, score: float, threshold: float, low: float | None = None) -> None:
        if low is None:
            low = min(threshold, max(threshold - _HYSTERESIS, _LEAST_END_THRESHOLD))
        progress = self._progress
        if math.isnan(score):
            raise ValueError(
                f"the score at {progress.scored / self._rate:.2f} s is NaN, so speech cannot be "
                "told from silence; look for a NaN or an infinity in the audio"
            )
        _check_thresholds(threshold, low, ValueError)
        if self._unscored() > 0:  # a spectrum has frames past the last sample
            self._follow(progress.scored, is_speech=score >= threshold, is_silence=score < low)
        progress.scored += self._hop
        self._give_what_is_settled()
        self._audio.forget_before(self._first_needed())

    def _follow(self, now: int, *, is_speech: bool, is_silence: bool) -> None:
        progress = self._progress
        if progress.start is None:
            progress.start = now if is_speech else None
            return
        if is_speech and progress.pause is not None:
            since, until = progress.longest_pause or (0, self._min_pause)
            if now - progress.pause > until - since:
                progress.longest_pause = [progress.pause, now]
            progress.pause = None
        if now - progress.start > self._cut_after:
            if progress.longest_pause is None:
                self._end(now, next_start=None if is_silence or progress.pause else now)
                return
            self._end(*progress.longest_pause)
        if is_silence:
            progress.pause = progress.pause or now
            if now - progress.pause >= self._min_silence:
                self._end_if_long_enough(progress.pause)

    def _give_what_is_settled(self) -> None:
        progress = self._progress
        heard = min(progress.scored, self._audio.end)
        if progress.start is not None and self._is_long_enough(progress.pause or heard):
            self._confirm()
        next_start = heard if progress.start is None else progress.start
        if progress.ended and next_start - progress.ended[1] >= 2 * self._padding:
            self._give_segment(self._padding)

    def _is_long_enough(self, end: int) -> bool:
        start = self._progress.start
        return start is not None and end - start > self._min_speech

    def _confirm(self) -> None:
        """The speech that is under way will give a segment, which settles the one before."""
        progress, padding = self._progress, self._padding
        if progress.start is None or progress.padded_start is not None:
            return
        if progress.ended:
            padding = min(padding, (progress.start - progress.ended[1]) // 2)
            self._give_segment(padding)
        progress.padded_start = max(0, progress.start - padding)
        self._events.append(SpeechEvent(True, progress.start / self._rate))

    def _end_if_long_enough(self, end: int) -> None:
        if self._is_long_enough(end):
            self._end(end, next_start=None)
        else:
            self._begin(None)

    def _end(self, end: int, next_start: int | None) -> None:
        self._confirm()
        self._events.append(SpeechEvent(False, end / self._rate))
        self._progress.ended = [self._progress.padded_start or 0, end]
        self._begin(next_start)

    def _begin(self, start: int | None) -> None:
        progress = self._progress
        progress.start = start
        progress.padded_start = progress.pause = progress.longest_pause = None

    def _give_segment(self, padding: int) -> None:
        if self._progress.ended:
            start, end = self._progress.ended
            end, self._progress.ended = min(end + padding, self._audio.end), None
            samples = self._audio.copy(start, end)
            self._segments.append(Segment(start / self._rate, end / self._rate, samples))

    def _finish(self) -> None:
        if abs(self._unscored()) > max(self._rate, 2 * self._hop):
            raise ValueError(
                f"expected a score for each {self._hop} samples, got "
                f"{self._progress.scored // self._hop} scores for {self._audio.end} samples; "
                "set hop= to the detector's own"
            )
        self._end_if_long_enough(self._audio.end)
        self._give_segment(self._padding)

    def _first_needed(self) -> int:
        progress = self._progress
        if progress.ended:
            return progress.ended[0]
        return (progress.scored if progress.start is None else progress.start) - self._padding


def _check_thresholds(threshold: float, low: float, error: type[Exception]) -> None:
    if not low <= threshold:
        raise error(
            f"expected end_threshold <= threshold, got {low:g} and {threshold:g}; "
            "lower end_threshold=, or leave it out"
        )


def _types(audio: TokenType, *numbers: TokenType, **_: Any) -> tuple[TokenType, TokenType]:
    chunk_of(audio)
    for what, each in zip(("the score", "threshold=", "end_threshold="), numbers, strict=False):
        is_single = each.is_fixed and math.prod(each.sizes) == 1 and each.dtype.kind in "biuf"
        if not (is_single or each == ANY):
            raise GraphError(f"expected {what} to be one number, got {each}; index or reduce it")
    return ANY, ANY


SPEECH_SEGMENTS = register(
    Operator(
        "speech_segments",
        ("audio", "score", "*thresholds"),
        _types,
        outputs=("events", "segments"),
        behavior=_SpeechSegments,
        rates=lambda node: Rates((None,) * len(node.inputs), (None, None), merging=True),
    )
)


def speech_segments(
    audio: Any,
    score: Any,
    rate: int,
    *,
    hop: int | None = None,
    threshold: Any = 0.5,
    end_threshold: Any = None,
    min_speech: float = 0.25,
    min_silence: float = 0.1,
    max_length: float | None = 30.0,
    min_pause: float = 0.098,
    padding: float = 0.03,
    name: str | None = None,
) -> tuple[Value, Value]:
    """Find speech by a detector's `score` for each `hop` samples. Returns events and segments.

    Speech starts at `threshold`, and ends after `min_silence` seconds under `end_threshold`, which
    is 0.15 less by default. It counts if it lasts over `min_speech`. A segment that would pass
    `max_length` is cut at its longest pause of over `min_pause`, or else at the limit. `hop` is
    needed only if the graph does not tell it.
    """
    try:
        audio, score, rate = as_value(audio), as_value(score), declare_count("rate", rate)
        if audio.node.is_static or score.node.is_static:
            raise GraphError("expected audio and scores that come from an input, got a constant")
        expect_rate(audio, rate)
        seconds = {"min_speech": min_speech, "min_silence": min_silence, "min_pause": min_pause}
        seconds |= {"padding": padding} | ({} if max_length is None else {"max_length": max_length})
        settings = {what: _samples(what, each, rate) for what, each in seconds.items()}
        settings["hop"] = hop = _hop(score, rate, hop)
        least = 2 * (hop + settings["padding"])
        if settings.get("max_length", least) < least:
            raise GraphError(
                f"expected max_length= to hold two hops and the padding, {least / rate:g} s, "
                f"got {max_length}; raise it, or lower padding="
            )
        thresholds = [_threshold("threshold=", threshold)]
        if end_threshold is not None:
            thresholds.append(_threshold("end_threshold=", end_threshold))
            if not isinstance(threshold, Value) and not isinstance(end_threshold, Value):
                _check_thresholds(threshold, end_threshold, GraphError)
    except GraphError as error:
        raise GraphError(f"signal.speech_segments ({user_line()}): {error}") from None
    attributes = {"rate": rate, "max_length": None, **settings}
    events, segments = SPEECH_SEGMENTS.apply([audio, score, *thresholds], attributes, name).outputs
    return events, segments


def _samples(what: str, seconds: Any, rate: int) -> int:
    if declare_number(f"{what}=", seconds) < 0:
        raise GraphError(f"expected {what}= to be 0 or more seconds, got {seconds}")
    return round(float(seconds) * rate)


def _hop(score: Value, rate: int, stated: int | None) -> int:
    seconds = seconds_between_tokens(score)
    found = None if seconds is None else seconds * rate
    if stated is None and (found is None or found.denominator != 1):
        raise GraphError(
            "the graph does not tell a whole number of samples for each score; give it as hop="
        )
    if stated is not None and found not in (None, declare_count("hop=", stated)):
        raise GraphError(
            f"there is a score for each {found} samples, but hop={stated}; leave it out"
        )
    return int(stated or found or 0)


def _threshold(what: str, given: Any) -> Value:
    if not isinstance(given, Value):
        return constant(declare_number(what, given), np.float64)
    if not given.node.is_static:
        raise GraphError(f"expected {what} to be a number or a parameter, got {given.path!r}")
    return given
