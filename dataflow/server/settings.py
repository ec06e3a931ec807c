"""What a server's owner decides: the models, and the limits on clients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from dataflow.errors import UsageError
from dataflow.graph.ports import check_parameters
from dataflow.graph.sample_rates import rate_among
from dataflow.program import Program, plan_of
from dataflow.signal.fitting import fit_frame
from dataflow.streams.usage_errors import check_count, check_seed


def _count(owner: object, field: attrs.Attribute[Any], value: Any) -> None:
    check_count(field.name, value)


def _seconds(owner: object, field: attrs.Attribute[Any], value: Any) -> None:
    if not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise UsageError(f"{field.name}= must be a positive number of seconds, got {value!r}")


@attrs.frozen(kw_only=True)
class Limits:
    """What a server allows its clients."""

    streams: int = attrs.field(default=1000, validator=_count)
    """Open streams, over all models and both protocols."""
    message_bytes: int = attrs.field(default=4 << 20, validator=_count)
    """A WebSocket message, or a request's body, before and after it is decompressed."""
    idle_seconds: float = attrs.field(default=60.0, validator=_seconds)
    """How long a stream may go with no message either way, and a request may take."""
    drain_seconds: float = attrs.field(default=20.0, validator=_seconds)
    """How long open streams may go on once the server is stopping."""
    recording_bytes: int = attrs.field(default=1000 << 20, validator=_count)
    """All recordings together. The oldest are deleted to make room."""
    threads: int = attrs.field(default=1, validator=_count)
    """The threads that share the work of a native call. All the models draw on the same ones."""


_optional_count = attrs.validators.optional(_count)


@attrs.frozen(eq=False)
class Model:
    """A program, and how clients' data reaches it."""

    program: Program = attrs.field()
    """What each stream runs."""
    frame: int | None = attrs.field(default=None, kw_only=True, validator=_optional_count)
    """PCM is cut into frames of this many samples, for each input that such a frame fits."""
    hop: int | None = attrs.field(default=None, kw_only=True, validator=_optional_count)
    """The samples from one frame's start to the next. The default is a whole frame."""
    rate: int | None = attrs.field(default=None, kw_only=True, validator=_optional_count)
    """PCM is resampled to this rate, for an input that declares none. The default is `sr`."""
    parameters: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    """Values in place of the graph's defaults. A client may still set its own."""
    seed: int | None = attrs.field(default=None, kw_only=True, converter=check_seed)
    """For the random nodes of each stream whose client gives none. The default is 0."""
    constants: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    """Inputs that were fixed when the model was loaded. A request may repeat them."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.program, Program):
            raise UsageError(
                f"expected a program to serve, got {type(self.program).__name__}; "
                "pass df.compile(graph)"
            )
        plan = plan_of(self.program)
        check_parameters(plan.graph, self.parameters)
        if self.hop is not None and self.hop > (self.frame or 0):
            raise UsageError(
                f"a hop of {self.hop} needs a frame at least as long, got {self.frame}"
            )
        if self.frame is not None and not any(takes_frames(self, name) for name in plan.inputs):
            listed = "; ".join(f"{name!r} takes {type_}" for name, type_ in plan.inputs.items())
            raise UsageError(
                f"no input holds a frame of {self.frame} samples: {listed}. Set the frame to an "
                "input's size, or leave it out"
            )
        for name, declared in plan.graph.input_rates.items():
            if self.rate not in (None, declared):
                raise UsageError(
                    f"input {name!r} takes audio at {declared} Hz, but the rate given is "
                    f"{self.rate}; leave it out, as clients state their own"
                )
        stated_rate(self, {})


def takes_frames(model: Model, name: str) -> bool:
    return fit_frame(model.frame, model.program.inputs[name]) is not None


def stated_rate(model: Model, parameters: Mapping[str, Any]) -> int | None:
    """For inputs that declare none: the model's `rate`, or what a setting such as `sr` says."""
    plan = plan_of(model.program)
    if plan.graph.input_rates:  # then `sr` may be about audio further in
        return model.rate
    setting = rate_among({**model.constants, **plan.defaults, **model.parameters, **parameters})
    if setting and model.rate not in (None, setting):
        raise UsageError(
            f"the model's settings say that it takes audio at {setting} Hz, but PCM is to be "
            f"resampled to {model.rate} Hz; give both the same rate, or leave one out"
        )
    return model.rate or setting
