"""The driver's copy of a stream's parameters, so that it can refuse a change at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dataflow.cluster.shipping import pack_all
from dataflow.cluster.tether import Tether
from dataflow.streams.core import StreamCore, check_parameters, derive


class Parameters:
    def __init__(self, unstarted: StreamCore, tether: Tether) -> None:
        self._plan, self._tether = unstarted.plan, tether
        self._values, self._chosen = unstarted.parameters, set(unstarted.chosen)

    def set(self, given: Mapping[str, Any]) -> None:
        checked = check_parameters(self._plan, given)
        self._prepare(checked)()
        self._chosen.update(checked)

    def prepare_defaults(self, checked: Mapping[str, Any]) -> Callable[[], None]:
        """Do all that may refuse them, and return the call that sets those it has not chosen."""
        inherited = {name: token for name, token in checked.items() if name not in self._chosen}
        return self._prepare(inherited) if inherited else lambda: None

    def _prepare(self, checked: Mapping[str, Any]) -> Callable[[], None]:
        values = {**self._values, **checked}
        derive(self._plan, values)
        parcels = pack_all("parameter", checked)

        def change() -> None:
            self._values = values
            self._tether.command("set", parcels)

        return change
