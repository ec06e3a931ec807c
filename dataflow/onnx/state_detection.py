"""Find a model's state: the outputs that are meant to be inputs of the next step."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping

from dataflow.errors import GraphError
from dataflow.graph.types import TokenType

Ports = Mapping[str, TokenType]

_SIDES = {"in", "input", "inputs", "out", "output", "outputs"}
_TIMES = {
    *("prev", "previous", "past", "old", "last", "init", "initial", "cur", "current"),
    *("next", "new", "present", "updated", "final", "n"),
}
_STATES = {"state", "states", "cache", "caches", "hidden", "cell", "memory", "mem", "h", "c"}
_SYNONYMS = {"hn": "h", "cn": "c", "hx": "h", "cx": "c", "ho": "h", "co": "c", "hi": "h", "ci": "c"}


def _words(name: str) -> list[str]:
    """`stateN` is state and n. TensorFlow's `:0` and PyTorch's `.1` only keep names unique."""
    bare = re.sub(r":0$|^([^.]+)\.1$", r"\1", name).replace("key_values", "")
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", bare)
    return [_SYNONYMS.get(word.lower(), word.lower()) for word in words]


def _stem(name: str) -> tuple[str, ...]:
    """What is left of a name without its side and its time. Numbers alone say nothing."""
    stem = tuple(word for word in _words(name) if word not in _SIDES | _TIMES)
    if not stem and {"past", "present"} & set(_words(name)):
        return ("past",)
    return () if all(word.isdigit() for word in stem) else stem


def _stem_from_zero(name: str) -> tuple[str, ...]:
    """So that `h0` meets `hn`."""
    return tuple(word for word in _stem(name) if word != "0")


def _sole_pairs(outputs: Ports, inputs: Ports, key: Callable[[str], object]) -> dict[str, str]:
    """The pairs of one key and one type in which neither side has another choice."""
    fits = [
        (output, name)
        for output in outputs
        for name in inputs
        if key(name) and key(name) == key(output) and outputs[output].overlaps(inputs[name])
    ]
    return {o: n for o, n in fits if sum(o == other or n == rival for other, rival in fits) == 1}


def _without(ports: Ports, *names: str) -> dict[str, TokenType]:
    return {name: type_ for name, type_ in ports.items() if name not in names}


def named_pairs(outputs: Ports, inputs: Ports) -> dict[str, str]:
    """The pairs that their names alone make."""
    state: dict[str, str] = {}
    for key in (_stem, _stem_from_zero):
        state |= _sole_pairs(_without(outputs, *state), _without(inputs, *state.values()), key)
    return state


def find_state(outputs: Ports, inputs: Ports, with_defaults: Ports) -> dict[str, str]:
    """Pair by name, and then by type alone. Refuse where there is a choice.

    The first input is the model's data, as `wav_in` is beside `wav_out`, unless the names of its
    pair speak of state or of time. Inputs `with_defaults` are mostly weights, so only a name
    pairs one of those.
    """
    state = named_pairs(outputs, with_defaults)
    state |= named_pairs(_without(outputs, *state), inputs)
    first = next(iter(inputs), "")
    partner = next((output for output, name in state.items() if name == first), "")
    in_doubt = bool(partner) and not {*_words(first), *_words(partner)} & (_STATES | _TIMES)
    if in_doubt:
        del state[partner]
    spare, free = _without(outputs, *state), _without(inputs, *state.values())
    data = next(iter(free), "")
    if len(spare) > 1 and not in_doubt:
        by_type = _sole_pairs(spare, free, lambda name: True)
        state |= {output: name for output, name in by_type.items() if name != data}
    _refuse_choices(state, _without(outputs, *state), _without(inputs, data, *state.values()))
    return {output: state[output] for output in outputs if output in state}


def _refuse_choices(state: Mapping[str, str], outputs: Ports, inputs: Ports) -> None:
    """A last output is the model's result, and so no candidate."""
    candidates = {
        name: fitting
        for name, type_ in inputs.items()
        if (fitting := [output for output in outputs if outputs[output].overlaps(type_)])
    }
    if candidates and len(outputs) != 1:
        listed = "; ".join(f"{name!r} could take {each}" for name, each in candidates.items())
        raise GraphError(
            f"its state is ambiguous: {listed}; name the pairs, as in "
            f"state={ {**state, **likely_state(outputs, inputs)} } or --state OUTPUT:INPUT"
        )


def likely_state(outputs: Ports, unwired: Ports) -> dict[str, str]:
    """A guess for messages: outputs and inputs of one type, the most alike in shape and name."""

    def likeness(pair: tuple[str, str]) -> float:
        same_shape = outputs[pair[0]].shape == unwired[pair[1]].shape
        return difflib.SequenceMatcher(None, *pair).ratio() + same_shape / 2

    pairs = [
        (out, name) for name in unwired for out in outputs if outputs[out].overlaps(unwired[name])
    ]
    state: dict[str, str] = {}
    for output, name in sorted(pairs, key=likeness, reverse=True):
        if output not in state and name not in state.values():
            state[output] = name
    return {output: state[output] for output in outputs if output in state}
