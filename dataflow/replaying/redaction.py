"""Scrub what came into a recorded stream from outside.

All else in a recording follows from that and the program. So a redacted copy is made by replaying
the scrubbed events, and recording the replay: no output, request or digest of the old one is in it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from dataflow.errors import UsageError
from dataflow.recording.events import RecordedEvent
from dataflow.recording.header import Header
from dataflow.streams import codec, snapshot


class Redactor:
    def __init__(self, scrub: Callable[[Any], Any]) -> None:
        self._scrub = scrub
        self._spares_names = self._text("key") != "key"
        """It changes any text at all, and would leave no field of a dict to be found."""

    def header(self, header: Header) -> Header:
        state = header.snapshot
        if state is not None:
            state = snapshot.dump(snapshot.map_tokens(snapshot.parse(state), self._token))
        parameters = {name: self._token(token) for name, token in header.parameters.items()}
        begun = {
            path: [[list(map(self._token, port)) for port in ports] for ports in firings]
            for path, firings in header.begun.items()
        }
        return attrs.evolve(header, parameters=parameters, snapshot=state, begun=begun)

    def event(self, event: RecordedEvent) -> RecordedEvent:
        fields, tokens = event.fields, event.tokens
        if event.kind in ("input", "set", "result"):
            tokens = list(map(self._token, tokens))
        elif event.kind == "attempt":
            tokens = list(map(self._details, tokens))
        if event.kind in ("result", "attempt", "fault"):
            fields = [*fields[:-1], fields[-1] and self._error(fields[-1])]
        elif event.kind == "close":
            ended, error, busy = fields
            fields = [ended, error and [error[0], self._text(error[1])], busy]
        return attrs.evolve(event, fields=fields, tokens=tokens)

    def _error(self, error: list[Any]) -> list[Any]:
        module, name, message, notes, *details = error
        texts = self._text(message), list(map(self._text, notes))
        return [module, name, *texts, *map(self._details, details)]

    def _details(self, details: dict[str, Any]) -> dict[str, Any]:
        return {
            "attributes": self._token(details["attributes"]),
            "lost": details.get("lost", []),
            "cause": details["cause"] and self._error(details["cause"]),
            "members": list(map(self._error, details["members"])),
        }

    def _text(self, text: str) -> str:
        if not isinstance(scrubbed := self._call(text), str):
            raise UsageError(
                f"redact= must give text for text, and gave {type(scrubbed).__name__}; "
                "return whatever it does not scrub as it is"
            )
        return scrubbed

    def _token(self, token: Any) -> Any:
        try:
            return codec.transform(token, self._part, keys=not self._spares_names)
        except (TypeError, ValueError) as error:
            raise UsageError(f"redact= cannot scrub a {type(token).__name__}: {error}") from error

    def _part(self, part: Any) -> Any:
        if self._spares_names and isinstance(part, dict):
            for key in [k for k in part if isinstance(k, str) and not k.isidentifier()]:
                if (scrubbed := self._text(key)) != key and scrubbed in part:
                    raise ValueError("two keys of a dict have become one; keep them distinct")
                part[scrubbed] = part.pop(key)
        return self._call(part)

    def _call(self, part: Any) -> Any:
        try:
            return self._scrub(part)
        except Exception as error:
            raise UsageError(
                f"redact= raised {type(error).__name__} for a {type(part).__name__}; it gets each "
                "part of a token and each error's text, and must return those that it leaves alone"
            ) from error
