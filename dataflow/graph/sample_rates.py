"""Sample rate inference: which values hold a signal, and at what rate.

A rate is stated in three kinds of place: on an input, on an output, and by a node that needs one,
such as a resampler. Each signal is followed forwards from its input, as a multiple of that
input's rate, so one statement anywhere on its way settles all of it:

    x --- x[::2] --- resample(24000, 16000) --- frame(512) --- model --- y
    r     r / 2      so r is 48000; 16000       a token for each 512 samples of 16000

Two statements that disagree are an error. A signal is lost at a node that could do anything to
it, such as a Python node. Then nothing is known, and so nothing is refused.

None of this enters a node's attributes or a token's type. So it changes no result, and no
recording or snapshot depends on it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator
from dataflow.graph.order import needed_nodes, sort_nodes
from dataflow.graph.types import TokenType, loose_array

_RATE_NAMES = {"sr", "sample_rate", "samplerate", "sampling_rate"}
_TRIAL_LENGTH = 2**12 * 3**3 * 5**3 * 7**2
"""A chunk's length that the usual strides and block sizes divide."""


@attrs.frozen
class SignalRate:
    """Chunks of samples at `rate`, or tokens of a fixed shape made from frames of such samples."""

    rate: Fraction
    origin: Value | None = None
    """The input of whose unknown rate `rate` is a multiple. With None, it is in Hz."""
    size: int | None = None
    """The samples in the frame that each token is made from. Chunks have none."""
    hop: Fraction | None = None
    """The samples from the start of one token's frame to the next, if that is known."""
    usual: int | None = None
    """The rate in Hz to assume if nothing states one."""

    def rate_of(self, length: int | None) -> Fraction | None:
        """The rate of the samples in its tokens, which each hold `length`."""
        if self.size in (None, length):
            return self.rate
        return self.rate * length / self.hop if length and self.hop else None

    def at(self, rate: Fraction | None, **framing: Any) -> SignalRate | None:
        """What is made from it at another rate."""
        return SignalRate(rate, self.origin, **framing) if rate else None


RULES: dict[Operator, Callable[[Node, SignalRate], SignalRate | None]] = {}
"""For an operator that cuts or joins samples: from its first input's signal to its output's."""


def infer_signals(
    nodes: Sequence[Node],
    inputs: Mapping[Value, SignalRate],
    outputs: Mapping[str, tuple[Value, int]] = {},
    defaults: Mapping[Value, int] = {},
) -> dict[Value, SignalRate]:
    """The signals whose rates are known, in Hz. `defaults` are for inputs that nothing settles."""
    inference = _RateInference(sort_nodes(nodes), inputs, outputs)
    inference.solve()
    for origin, rate in defaults.items():
        inference.assume(origin, rate)
    for value, signal in list(inference.signals.items()):
        if signal.usual is not None:
            inference.assume(value, signal.usual)
    return {value: each for value, each in inference.signals.items() if each.origin is None}


def input_signal(value: Value, rate: int, hop: int | None = None) -> SignalRate:
    """An input's audio. Only what cuts its frames can know their `hop`."""
    size = max(value.type.sizes, default=1) if value.type.is_fixed else None
    return SignalRate(Fraction(rate), None, size, Fraction(hop) if size and hop else None)


def expect_rate(value: Value, rate: float, *, needed_by: str = "it") -> None:
    """State that `value` is audio at that rate, or is made from frames of such audio."""
    signal = _signal_so_far(value)
    if signal and signal.origin is None and _is_framed_audio(value, signal) and signal.rate != rate:
        raise GraphError(_mismatch(needed_by, Fraction(rate), signal.rate))
    value.node.sample_rate = rate


def seconds_between_tokens(value: Value) -> Fraction | None:
    """For a value that is made from frames of audio, if what is built so far tells."""
    signal = _signal_so_far(value)
    return signal.hop / signal.rate if signal and signal.hop and signal.origin is None else None


def _signal_so_far(value: Value) -> SignalRate | None:
    upstream = needed_nodes((), [value])
    graph = value.node.owner.graph
    declared = {graph.inputs[port]: n for port, n in graph.input_rates.items()} if graph else {}
    inputs = {each: input_signal(each, n) for each, n in declared.items()}
    nodes = sort_nodes([node for node in value.node.owner.nodes if node in upstream])
    inference = _RateInference(nodes, inputs, {})
    inference.solve()
    return inference.signals.get(value)


def rate_among(settings: Mapping[str, Any]) -> int | None:
    """The sample rate among a model's constants, which goes by a name such as `sr`."""
    for name, setting in settings.items():
        if name.casefold() in _RATE_NAMES and (array := loose_array(setting)).size == 1:
            number = array.item()
            if array.dtype.kind in "iuf" and number >= 1 and float(number).is_integer():
                return int(number)
    return None


def audio_rate(value: Value, signal: SignalRate | None) -> int | None:
    """The rate at which a value's tokens play end to end, if they do."""
    if signal is None or (value.type.is_array and value.dtype.kind not in "fi"):
        return None
    length = max(value.type.sizes, default=1) if value.type.is_fixed else None
    if signal.hop not in (None, signal.size) and length == signal.size:
        return None  # the frames overlap
    rate = signal.rate_of(length)
    return int(rate) if rate is not None and rate.denominator == 1 else None


@attrs.define
class _RateInference:
    _nodes: Sequence[Node]
    _inputs: Mapping[Value, SignalRate]
    _outputs: Mapping[str, tuple[Value, int]]
    _settled: dict[Value, Fraction] = attrs.Factory(dict)
    """The rates found for inputs that declare none."""
    signals: dict[Value, SignalRate] = attrs.Factory(dict)

    def solve(self) -> None:
        """Follow every signal, and again whenever that has settled an input's rate."""
        settled = -1
        while settled < len(self._settled):
            settled, self.signals = len(self._settled), {}
            for node in self._nodes:
                self._follow(node)
            for name, (value, rate) in self._outputs.items():
                signal = self.signals.get(value)
                if signal and (signal.size is None or {signal.size, signal.hop} & {*value.shape}):
                    self._require(f"output {name!r}", signal, Fraction(rate))

    def assume(self, value: Value, rate: int) -> None:
        if (signal := self.signals.get(value)) and signal.origin is not None:
            self._settled[signal.origin] = rate / signal.rate
            self.solve()

    def _follow(self, node: Node) -> None:
        if node.operator.name == "keyed":
            self._follow_into(node)
        for value in node.outputs:
            if (signal := self._signal_of(value)) is not None:
                self.signals[value] = signal
                if node.sample_rate is not None and _is_framed_audio(value, signal):
                    self._require(str(node), signal, Fraction(node.sample_rate))

    def _follow_into(self, node: Node) -> None:
        """Each key's audio has the rate that the feed is known to have. It settles none outside."""
        (body,) = node.bodies
        for inner, outer in zip([*body.inputs.values()][::-1], node.inputs[::-1], strict=False):
            if (signal := self.signals.get(outer)) and signal.origin is None:
                self.signals[inner] = signal
        for member in sort_nodes(body.nodes):
            if not any(value in self.signals for value in member.outputs):
                self._follow(member)

    def _signal_of(self, value: Value) -> SignalRate | None:
        node, operator = value.node, value.node.operator
        if operator.name == "input":
            unit = attrs.evolve(input_signal(value, 1), origin=value)
            if value in self._settled:
                return attrs.evolve(unit, rate=self._settled[value], origin=None)
            return self._inputs.get(value, unit)
        given = {each: self.signals[each] for each in node.inputs if each in self.signals}
        if not given or operator.runs_user_code:
            return None
        if operator.kernel is not None or operator in RULES:
            self._check_alike(node, given)
        if operator in RULES:
            first = given.get(node.inputs[0])
            return RULES[operator](node, first) if first and value.index == 0 else None
        if value.type.is_fixed:
            return _of_frames(value, given)
        if operator.kernel is not None:
            return _of_chunks(value, given)
        passed = [signal for each, signal in given.items() if each.type == value.type]
        if node.bodies or not passed:
            return None
        self._check_alike(node, given)
        return passed[0]  # it steers whole chunks

    def _check_alike(self, node: Node, given: Mapping[Value, SignalRate]) -> None:
        """Chunks that meet have one rate. Frames that meet come equally often."""
        for is_framed in (False, True):
            alike = [s for s in given.values() if (s.hop if is_framed else s.size is None)]
            alike.sort(key=lambda signal: signal.origin is not None)
            for other in alike[1:]:
                first = alike[0]
                rate = first.rate * (other.hop or 1) / (first.hop or 1)
                if first.origin is None and other.origin is not None:
                    self._require(str(node), other, rate)
                elif first.origin is None and other.rate not in (rate, first.rate):
                    raise GraphError(
                        f"{node}: it joins audio at {_hertz(first.rate)} with audio at "
                        f"{_hertz(other.rate)}; convert one with signal.resample"
                    )

    def _require(self, where: str, signal: SignalRate, rate: Fraction) -> None:
        if signal.origin is not None:
            self._settled.setdefault(signal.origin, rate / signal.rate)
        elif signal.rate != rate:
            raise GraphError(_mismatch(where, rate, signal.rate))


def _of_frames(value: Value, given: Mapping[Value, SignalRate]) -> SignalRate | None:
    """A token stands for the time of those that it is made from."""
    node = value.node
    for port, each in enumerate(node.inputs):
        if (signal := given.get(each)) and signal.size is not None:
            rates = node.operator.rates(node)
            taken, made = rates.consume[port], rates.produce[value.index]
            if signal.hop and taken and made and taken != made:
                return attrs.evolve(signal, hop=signal.hop * taken / made)
            return signal
    return None


def _of_chunks(value: Value, given: Mapping[Value, SignalRate]) -> SignalRate | None:
    """The operator's own shape rule tells how a chunk's length scales, as by half in `x[::2]`."""
    node = value.node
    chunks = {v: s for v, s in given.items() if (v.type.shape or ()).count(None) == 1}
    if node.operator.binds_late or not chunks or (value.type.shape or ()).count(None) != 1:
        return None

    def length_for(samples: int) -> int:
        types = [_with_length(v.type, samples) if v in chunks else v.type for v in node.inputs]
        made = node.operator.infer(*types, **node.attributes)
        type_ = made[value.index] if isinstance(made, tuple) else made
        return type_.sizes[value.shape.index(None)]

    try:
        growth = length_for(2 * _TRIAL_LENGTH) - length_for(_TRIAL_LENGTH)
    except GraphError:  # it does not take chunks of every length
        return None
    signal = next(iter(chunks.values()))
    return signal.at(signal.rate * growth / _TRIAL_LENGTH)


def _with_length(type_: TokenType, length: int) -> TokenType:
    return TokenType(tuple(length if n is None else n for n in type_.dims), type_.dtype)


def _is_framed_audio(value: Value, signal: SignalRate) -> bool:
    """Whether a token still is its samples or their spectrum, as `frames[::3]` is not."""
    return signal.size is None or bool({signal.size, signal.size // 2 + 1} & {*value.shape})


def _mismatch(where: str, expected: Fraction, actual: Fraction) -> str:
    return (
        f"{where} is for audio at {_hertz(expected)}, but gets audio at {_hertz(actual)}; "
        "correct the rate that is wrong, or convert the audio with signal.resample"
    )


def _hertz(rate: Fraction) -> str:
    return f"{float(rate):.10g} Hz"
