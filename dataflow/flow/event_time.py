"""Keys, event times and the watermark, for every operator that has them.

Inside an operator a time is a *tick*, which is a plain Python number. A time that is a number is
its own tick. A datetime's is its count of microseconds since 1970, in UTC if it has a zone, so a
change of the clocks neither stretches a window nor repeats one. Durations are in the same unit.

What is wrong with an argument is a `GraphError`. What is wrong with a token is a `ValueError` or a
`TypeError`, which its actor reports as the node's failure.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
from collections.abc import Hashable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from dataflow.errors import GraphError

Tick: TypeAlias = float
"""An int stays an int, and so is exact at any size."""

PLAIN_KEYS = frozenset((str, int, bytes))
"""These are keys as they are, so a hot loop may test for them before it calls `as_key`."""

_NUMPY: Any = np.generic, np.ndarray
_MICROSECOND = timedelta(microseconds=1)
_EPOCHS = {False: datetime(1970, 1, 1), True: datetime(1970, 1, 1, tzinfo=UTC)}


def as_key(token: Any) -> Hashable:
    """The token as a dict's key. NumPy's scalars become Python's, also inside a tuple."""
    if type(token) in PLAIN_KEYS:
        return token  # type: ignore[no-any-return]
    if type(token) is tuple:
        return tuple(map(as_key, token))
    key = _scalar(token, "key")
    try:
        hash(key)
    except TypeError:
        raise TypeError(
            f"expected a key that can be hashed, got {_described(token)}; "
            "use text, a whole number or a tuple of them"
        ) from None
    if key != key:
        raise ValueError(
            f"expected a key that equals itself, got {key!r}; "
            "drop the tokens that have no key, or give them one such as None"
        )
    return key  # type: ignore[no-any-return]


def declare_durations(where: str, **durations: Any) -> tuple[bool, dict[str, Tick | None]]:
    """Whether these are for datetimes, and each in ticks. None stays None, and 0 fits either kind.

    None of them may be negative. The caller refuses a zero where that makes no sense.
    """
    ticks: dict[str, Tick | None] = dict.fromkeys(durations)
    kinds: dict[bool, str] = {}
    for name, given in durations.items():
        if given is None:
            continue
        is_dated, tick = _duration(given)
        if tick is None or not 0 <= tick < math.inf:
            raise GraphError(
                f"{where}: expected {name}= to be a finite number, or a timedelta of whole "
                f"microseconds, and not negative; got {given!r}"
            )
        ticks[name] = tick
        if tick or is_dated:
            kinds.setdefault(is_dated, name)
    if len(kinds) > 1:
        raise GraphError(
            f"{where}: expected durations of one kind, got a timedelta for {kinds[True]}= and a "
            f"number for {kinds[False]}=; use timedeltas if the times are datetimes, else numbers"
        )
    return True in kinds, ticks


class Watermark:
    """How far event time has got in one stream: the greatest time so far, less `lateness`.

    It also reads the stream's times, since the first of them settles whether they have zones.
    """

    __slots__ = ("dated", "greatest", "lateness", "level", "zoned")

    def __init__(self, *, dated: bool, lateness: Tick = 0) -> None:
        self.dated, self.lateness = dated, lateness
        self.zoned: bool | None = None
        self.greatest: Tick = -math.inf
        self.level: Tick = -math.inf
        """A tick under this is late."""

    def advance(self, tick: Tick) -> None:
        if tick > self.greatest:
            self.greatest, level = tick, tick - self.lateness
            if level > self.level:
                self.level = level

    def tick(self, token: Any) -> Tick:
        """Check a time and convert it. This does not move the watermark."""
        kind = type(token)
        if not self.dated and (kind is int or (kind is float and token - token == 0)):
            return token  # type: ignore[no-any-return]
        if kind is datetime and self.dated:
            return self._microseconds(token)
        time = _scalar(token, "time")
        if type(time) is not kind and type(time) in (int, float):
            return self.tick(time)
        if isinstance(time, np.datetime64):
            time = math.nan if np.isnat(time) else time.astype("datetime64[us]").item()
        is_number = isinstance(time, numbers.Real) and not isinstance(time, bool)
        if not (is_number or isinstance(time, datetime)):
            raise TypeError(
                f"expected a time that is a number or a datetime, got {_described(token)}; "
                "convert it first, as with float or datetime.fromisoformat"
            )
        if time != time or time in (math.inf, -math.inf):
            raise ValueError(
                f"expected a finite time, got {token!r}; drop such tokens first, with flow.keep"
            )
        if is_number == self.dated:
            wanted, remedy = ("datetime", "numbers") if is_number else ("number", "timedeltas")
            raise TypeError(
                f"expected a time that is a {wanted}, to suit the node's durations, got {token!r}; "
                f"convert the times, or give the durations as {remedy}"
            )
        if is_number:
            return int(time) if isinstance(time, numbers.Integral) else float(time)
        return self._microseconds(time)

    def ticks(self, tokens: Sequence[Any]) -> Iterable[Tick]:
        """`tick` of each. A run of good times of one type needs no line of Python for each."""
        kinds = set(map(type, tokens)) if len(tokens) > 1 else None
        if not self.dated and (kinds == {int} or (kinds == {float} and math.isfinite(sum(tokens)))):
            return tokens
        if self.dated and self.zoned is not None and kinds == {datetime}:
            with contextlib.suppress(TypeError):  # some have zones, and some do not
                since = map(operator.sub, tokens, repeat(_EPOCHS[self.zoned]))
                return list(map(operator.floordiv, since, repeat(_MICROSECOND)))
        return map(self.tick, tokens)

    def time(self, tick: Tick) -> Any:
        """A tick as users see it. A datetime is in UTC if the stream's times have zones."""
        return _EPOCHS[bool(self.zoned)] + _MICROSECOND * tick if self.dated else tick

    def duration(self, ticks: Tick) -> Any:
        return _MICROSECOND * ticks if self.dated else ticks

    def export_state(self) -> dict[str, Any]:
        return {"greatest": self.greatest, "level": self.level, "zoned": self.zoned}

    def load_state(self, state: dict[str, Any]) -> None:
        """The level never falls, so a greater `lateness` opens nothing that has been closed."""
        self.greatest, self.level, self.zoned = state["greatest"], state["level"], state["zoned"]

    def _microseconds(self, time: datetime) -> int:
        zoned = time.utcoffset() is not None
        if zoned is not self.zoned:
            if self.zoned is not None:
                had, has = ("no zone", "one") if zoned else ("a zone", "none")
                raise ValueError(
                    f"expected a time with {had}, like those before it, got {time.isoformat()}, "
                    f"which has {has}; give every time its zone, as with .replace(tzinfo=UTC)"
                )
            self.zoned = zoned
        return (time - _EPOCHS[zoned]) // _MICROSECOND


def _scalar(token: Any, what: str) -> Any:
    """Python's own value for one of NumPy's scalars, or for an array of no axes."""
    if not isinstance(token, _NUMPY) or token.shape:
        return token
    if token.dtype.kind in "Mm":
        return token[()]  # `item` would make a bare int of nanoseconds
    value = token.item()
    if token.dtype.kind == "f" and token.dtype.itemsize < 8:
        exact_below = 2 ** (np.finfo(token.dtype).nmant + 1)
        if exact_below <= abs(value) < math.inf:
            raise ValueError(
                f"expected a {what} that has kept its digits, got {value:.0f} as {token.dtype}, "
                f"which skips whole numbers from {exact_below:,} up; use int64 or float64"
            )
    return value


def _duration(given: Any) -> tuple[bool, Tick | None]:
    if isinstance(given, np.timedelta64):
        unit = np.datetime_data(given.dtype)[0]
        if np.isnat(given) or unit in ("Y", "M", "generic"):
            return True, None
        whole, rest = divmod(given, np.timedelta64(1, "us"))
        return True, None if rest else int(whole)
    if isinstance(given, timedelta):
        return True, None if given % _MICROSECOND else given // _MICROSECOND
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        return False, None
    number: Any = given
    is_whole = isinstance(given, numbers.Integral) or float(given).is_integer()
    return False, int(number) if is_whole else float(number)


def _described(token: Any) -> str:
    if isinstance(token, np.ndarray):
        return f"an array of shape {token.shape}"
    text = repr(token)
    return f"the {type(token).__name__} {text if len(text) <= 60 else text[:57] + '...'}"
