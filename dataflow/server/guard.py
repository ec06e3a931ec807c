"""Who may talk to the server: the token, and the Host and Origin that a browser sends."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from dataflow.errors import UsageError
from dataflow.server.refusal import Refusal, shown

_TOKEN = re.compile("[!-~]+")


class Guard:
    def __init__(self, token: str | None, hosts: Iterable[str], origins: Iterable[str]) -> None:
        if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise UsageError("the token must be ASCII text with no spaces, and not empty")
        if isinstance(hosts, str) or isinstance(origins, str):
            raise UsageError("allowed_hosts= and allowed_origins= each take a list of strings")
        self._token = token
        self._hosts = {"localhost", *map(_allowed_host, hosts)}
        self.origins = sorted(map(_allowed_origin, origins))

    @property
    def needs_token(self) -> bool:
        return self._token is not None

    def check_source(self, headers: Headers) -> None:
        """Refuse another site's page, whether it calls us directly or rebinds its own name."""
        host, origin = headers.get("host", ""), headers.get("origin")
        # A rebound page has no token, so with one, other clients may use any name.
        if (origin is not None or not self.needs_token) and not self._is_ours(host):
            raise Refusal(
                403,
                f"the Host {shown(host)} is not allowed; "
                "name it with --allow-host, or allowed_hosts=",
            )
        if origin is None or origin.lower() in self.origins:
            return
        if origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            raise Refusal(
                403,
                f"the Origin {shown(origin)} is not allowed; "
                "name it with --allow-origin, or allowed_origins=",
            )

    def check_token(self, headers: Headers, stated: str | None = None) -> None:
        """A browser's WebSocket can set no header, so it states the token in a message."""
        if self._token is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = stated or (bearer.strip() if scheme.lower() == "bearer" else "")
        if not given:
            raise Refusal(401, "a token is needed; send the header `Authorization: Bearer TOKEN`")
        if not hmac.compare_digest(given.encode(errors="replace"), self._token.encode()):
            raise Refusal(401, "the token is wrong")

    def _is_ours(self, host: str) -> bool:
        """No other site can own an address, only a name."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _allowed_host(host: str) -> str:
    if not host or any(mark in host for mark in ":/* "):
        raise UsageError(f"expected a host's name alone, such as vad.example.com, got {host!r}")
    return host.lower()


def _allowed_origin(origin: str) -> str:
    scheme, _, place = origin.lower().removesuffix("/").partition("://")
    if not (scheme and place) or any(mark in place for mark in "/* "):
        raise UsageError(f"expected an origin such as https://app.example.com, got {origin!r}")
    return f"{scheme}://{place}"
