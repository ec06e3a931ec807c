"""`time_window`: tumbling, sliding and session windows of event time."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from trio.lowlevel import disable_ki_protection

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.values import ATOMS, seal
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError, choices
from dataflow.flow import inspection
from dataflow.flow.event_time import PLAIN_KEYS, Tick, Watermark, as_key, declare_durations
from dataflow.flow.open_windows import Closed, FixedWindows, OpenWindows, Reduce, Sessions
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator, constant
from dataflow.graph.registry import register
from dataflow.graph.types import ANY, TokenType, declare_count

_BY_NAME: dict[str, Reduce] = {
    "add": operator.add,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "numpy.add": np.add,
    "numpy.minimum": np.minimum,
    "numpy.maximum": np.maximum,
}
"""A node holds these reductions as text, so that its graph can be saved."""
_READ_LATE = "give time_window's second result to an output or a sink"


class Window(NamedTuple):
    """What `time_window` gives. It covers `start <= time < end`."""

    key: Any
    """None if the windows have no keys."""
    start: Any
    """A number or a datetime, as the times are."""
    end: Any
    """The first time that is not in it."""
    value: Any
    """The list of its tokens in the order of their arrival, or their reduction."""


class _TimedToken(NamedTuple):
    key: Hashable
    tick: Tick
    token: Any


class TimeWindow(Behavior):
    """With `max_jump`, a token that is far ahead is held back, and the next one decides.

    If that is near it, the feed has moved on, as after an outage, and both count. If not, it was a
    lone wild time. The stream's first token has nothing to be ahead of, so it is held likewise.
    """

    _held: _TimedToken | None

    def __init__(self, node: Node, environment: Environment) -> None:
        self._path, self._settings = node.path, node.attributes
        self._max_jump: Tick | None = node.attributes["max_jump"]
        self.needs = (1,) * len(node.inputs)
        self._late_is_read = False
        self._start_afresh()

    def attach(self, actor: Actor) -> None:
        windows, late = actor.outputs
        self._late_is_read = bool(late)
        if self._settings["reduces"] and len(windows) == 1:  # a reduction shares no token
            windows[0].is_private = True

    @property
    def idle_entries(self) -> int:
        """How much state it has that only a firing or a control event changes."""
        return len(self._open)

    @disable_ki_protection
    def execute(self, claim: Claim) -> None:
        self._given: list[Window] = []
        self._late: list[Any] = []
        claim.outputs = self._given, self._late
        try:
            if self.busy:
                self._give_the_rest()
            else:
                self._take(claim)
        finally:
            del self._given, self._late

    def flush(self) -> None:
        self.busy = self.ignores_room = True

    def abort(self) -> None:
        self.busy = False

    def export_state(self) -> dict[str, Any]:
        windows, keys, values = self._open.export()
        held = self._held
        layout = [self._watermark.export_state(), windows, held and held.tick]
        ahead = [] if held is None else [held.key, held.token]
        return {self._path: {"layout": layout, "keys": keys, "values": values, "ahead": ahead}}

    def load_state(self, states: dict[str, Any]) -> None:
        state = states[self._path]
        watermark, windows, tick = state["layout"]
        self._start_afresh()
        self._watermark.load_state(watermark)
        self._open.load(windows, state["keys"], state["values"])
        if state["ahead"]:
            self._held = _TimedToken(state["ahead"][0], tick, state["ahead"][1])

    def _start_afresh(self) -> None:
        settings = self._settings
        reduce = settings.get("reduce")
        rest = _BY_NAME[reduce] if isinstance(reduce, str) else reduce, settings["max_windows"]
        self._open: OpenWindows = (
            FixedWindows(settings["size"], settings["hop"], *rest)
            if settings["gap"] is None
            else Sessions(settings["gap"], *rest)
        )
        self._watermark = Watermark(dated=settings["dated"], lateness=settings["lateness"])
        self._held = None

    def _take(self, claim: Claim) -> None:
        tokens, times, *keyed = claim.tokens
        keys: Iterable[Any] = keyed[0] if keyed else itertools.repeat(None)
        if keyed and not PLAIN_KEYS.issuperset(map(type, keys)):
            keys = map(as_key, keys)
        watermark, add, count, deadline = self._watermark, self._open.add, 0, claim.deadline
        # A graph that no longer has max_jump= may be given a state with a token held back.
        place = self._place if self._max_jump is None and self._held is None else self._vet
        try:
            for token, tick, key in zip(tokens, watermark.ticks(times), keys, strict=False):
                if watermark.level <= tick <= watermark.greatest and self._held is None:
                    add(key, tick, token)
                else:
                    place(key, tick, token)
                count += 1
                if perf_counter() > deadline:
                    break
        finally:
            claim.taken = claim.fired = count

    def _vet(self, key: Hashable, tick: Tick, token: Any) -> None:
        most = math.inf if self._max_jump is None else self._max_jump
        if (held := self._held) is not None:
            is_first = self._watermark.greatest == -math.inf
            apart = held.tick - tick if is_first else abs(held.tick - tick)
            self._release(held, is_lone=apart > most)
        if tick - self._watermark.greatest > most:
            self._held = _TimedToken(key, tick, token)
        else:
            self._place(key, tick, token)

    def _release(self, held: _TimedToken, *, is_lone: bool) -> None:
        self._held = None
        if not is_lone:
            self._place(*held)
        elif self._late_is_read:
            self._late.append(held.token)
        else:
            time, duration = self._watermark.time, self._watermark.duration
            raise ValueError(
                f"the token at {time(held.tick)} is more than max_jump="
                f"{duration(self._max_jump or 0)} away from those around it, and nothing reads "
                f"`late`; {_READ_LATE}, or raise max_jump="
            )

    def _place(self, key: Hashable, tick: Tick, token: Any) -> None:
        watermark = self._watermark
        if tick >= watermark.level:
            watermark.advance(tick)
            if watermark.level >= self._open.next_end:
                self._give(self._open.close(watermark.level))
            self._open.add(key, tick, token)
        elif self._late_is_read:
            self._late.append(token)
        else:
            time = watermark.time
            raise ValueError(
                f"the token at {time(tick)} is late, and nothing reads `late`: the token at "
                f"{time(watermark.greatest)} moved the watermark to {time(watermark.level)}; "
                f"{_READ_LATE}, or raise lateness= to "
                f"{watermark.duration(watermark.greatest - tick)} or more. If that second time is "
                "wild, also set max_jump="
            )

    def _give_the_rest(self) -> None:
        self.busy = False
        if self._held is not None:
            self._release(self._held, is_lone=self._watermark.greatest > -math.inf)
        self._give(self._open.close(math.inf))

    def _give(self, closed: Iterable[Closed]) -> None:
        time, reduces = self._watermark.time, self._settings["reduces"]
        for start_tick, end_tick, values in closed:
            start, end = time(start_tick), time(end_tick)
            held: Iterable[Any] = values.values()
            if reduces and not ATOMS.issuperset(map(type, held)):
                held = map(seal, held)
            fields = zip(values, itertools.repeat(start), itertools.repeat(end), held)
            self._given += map(tuple.__new__, itertools.repeat(Window), fields)  # as `_make` does


def _window_types(
    x: TokenType, time: TokenType, *key: TokenType, dated: bool, **settings: Any
) -> tuple[TokenType, TokenType]:
    _check_durations(settings)
    reduce = settings.get("reduce")
    if settings["reduces"] != (callable(reduce) or reduce in list(_BY_NAME)):
        raise GraphError(f"there is no reduction {reduce!r:.60}; {choices(reduce, _BY_NAME)}")
    if time.dtype is not object and (dated or not _is_scalar(time, "iuf")):
        wanted = "a datetime, as the durations are timedeltas" if dated else "one number"
        raise GraphError(
            f"time= must be {wanted}, for each token, got {time}; "
            "declare datetimes with dtype=object, and numbers with shape=()"
        )
    if key and key[0].is_array and not _is_scalar(key[0], "biuf"):
        raise GraphError(
            f"key= must be one value that can be hashed, for each token, got {key[0]}; "
            "declare it with shape=(), or with dtype=object for text and tuples"
        )
    return ANY, x


def _check_durations(settings: dict[str, Any]) -> None:
    size, hop, gap, limit = (settings[name] for name in ("size", "hop", "gap", "max_windows"))
    if (size is None) == (gap is None) or (size is None) != (hop is None):
        raise GraphError("expected either size=, with hop= if they slide, or gap= for sessions")
    for option in ("size", "hop", "gap", "max_jump"):
        if settings[option] == 0:
            raise GraphError(f"expected {option}= to be more than 0, got 0")
    if size is not None and hop > size:
        raise GraphError("expected hop <= size, or some tokens would be in no window; lower hop=")
    if size is not None and size > hop * limit:
        raise GraphError(
            f"each token would be in {size / hop:,.0f} windows, and at most {limit:,} may be open; "
            "raise hop=, or max_windows="
        )


def _is_scalar(type_: TokenType, kinds: str) -> bool:
    return type_.is_array and type_.dtype.kind in kinds and not type_.shape


TIME_WINDOW = register(
    Operator(
        "time_window",
        ("x", "time", "*key"),
        _window_types,
        outputs=("windows", "late"),
        behavior=TimeWindow,
        rates=lambda node: Rates((1,) * len(node.inputs), (None, None)),
    )
)


def time_window(
    x: Any,
    *,
    time: Any,
    key: Any = None,
    size: float | timedelta | None = None,
    hop: float | timedelta | None = None,
    gap: float | timedelta | None = None,
    lateness: float | timedelta = 0,
    reduce: Callable[[Any, Any], Any] | None = None,
    max_jump: float | timedelta | None = None,
    max_windows: int = 1_000_000,
    name: str | None = None,
) -> tuple[Value, Value]:
    """Group the tokens of `x` by their `time` and `key`. Returns the windows, and the late tokens.

    Windows of `size` start at multiples of `hop`. With `gap` in their place, a session ends that
    long after its last token. Each is a `Window`, and is given once the watermark reaches its end.
    The watermark is the greatest time so far, less `lateness`; a token under it is late. So is a
    lone token that is more than `max_jump` ahead. At most `max_windows` may be open at once.
    """
    where = f"time_window ({user_line()})"
    dated, ticks = declare_durations(
        where,
        size=size,
        hop=size if hop is None else hop,
        gap=gap,
        lateness=lateness or 0,
        max_jump=max_jump,
    )
    limit = declare_count(f"{where}: max_windows=", max_windows)
    if not isinstance(time, Value) or time.node.is_static:
        raise GraphError(
            f"{where}: time= takes a value of the graph with a time for each token, got "
            f"{time!r:.60}; take it from the events with a @df.operator, or give it an input"
        )
    if not (key is None or isinstance(key, Value)):
        raise GraphError(
            f"{where}: key= takes a value of the graph with a key for each token, got "
            f"{key!r:.60}; take it from the events with a @df.operator, or give it an input"
        )
    settings: dict[str, Any] = {**ticks, "dated": dated, "max_windows": limit}
    settings["reduces"] = reduce is not None
    if reduce is not None:
        settings["reduce"] = _checked_reduce(where, reduce)
    tokens = x if isinstance(x, Value | np.ndarray) else constant(x, object)
    keys = [] if key is None else [key]
    windows, late = TIME_WINDOW.apply([tokens, time, *keys], settings, name).outputs
    return windows, late


def _checked_reduce(where: str, reduce: Any) -> Any:
    is_function = callable(reduce) and not hasattr(reduce, "operator")
    is_plain = is_function and not (inspection.is_async(reduce) or inspection.is_generator(reduce))
    if not (is_plain and inspection.takes(reduce, 2)) or reduce in (sum, np.sum, np.mean):
        raise GraphError(
            f"{where}: reduce= takes a plain function of the value so far and the next token, such "
            f"as operator.add or max, got {reduce!r:.60}; or leave it out, and work on the list"
        )
    return next((name for name, known in _BY_NAME.items() if known is reduce), reduce)
