"""`generate`: the nodes of the cycle, around those of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.flow.generation.options import CHECKS, UNLIMITED, check_prompt
from dataflow.flow.generation.replies import EACH_STEP, FURTHER_INPUT, REPLIES
from dataflow.flow.generation.sampling import SAMPLE
from dataflow.flow.memory import CURRENT, FED, INITIAL, MEMORIZE, memorize
from dataflow.flow.random import numbered_uniform
from dataflow.graph.meta import open_scope
from dataflow.graph.names import CURRENT_SCOPE, user_line
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import CONSTANT, as_value, constant
from dataflow.graph.signatures import signature_of
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import declare_count
from dataflow.ops.shape import along
from dataflow.ops.varying import check_size

PIECE = 32
"""The ids in a prompt's first piece. They share the weights, and cost a few times what one does."""

_NEVER: tuple[int, ...] = ()


def generate(
    model: Callable[..., Any],
    prompt: Any,
    *,
    stop: Any = None,
    max_tokens: Any = None,
    temperature: Any = 0.0,
    top_k: Any = None,
    top_p: Any = 1.0,
    remember: Any = False,
    piece_size: int = PIECE,
    name: str | None = None,
    **inputs: Any,
) -> tuple[Value, Value]:
    """For each prompt, give the ids of a reply, and a bool that is true beside the last one.

    `model` is a decoder, or a function `(ids, positions, **inputs) -> logits` of 1-d ids. A reply
    ends with an id in `stop`, or after `max_tokens`. `temperature=0` is greedy. These options and
    `inputs` may be values, which give one token for each reply. The model's state is reset for each
    prompt, unless `remember=True`. It gets a prompt in pieces of at most `piece_size` ids.
    """
    where = f"generate ({user_line()})"
    if not callable(model):
        raise GraphError(
            f"{where}: expected a decoder or a function first, got {model!r:.60}; "
            "load a file with df.load_decoder"
        )
    if stop is None and max_tokens is None:
        raise GraphError(f"{where}: a reply would never end; give stop=, max_tokens= or both")
    options = {
        "remember": remember,
        "stop": _NEVER if stop is None else stop,
        "max_tokens": UNLIMITED if max_tokens is None else max_tokens,
        "temperature": temperature,
        "top_k": UNLIMITED if top_k is None else top_k,
        "top_p": 1.0 if top_p is None else top_p,
    }
    stated = {"piece": declare_count("generate: piece_size=", piece_size)}
    given = {port: value for port, value in inputs.items() if _varies(value)}
    with open_scope("generate", name, [prompt, *options.values(), *given.values()]):
        prompt = _checked(where, lambda ids: check_prompt(ids, None), prompt)
        asked = {key: _checked(where, CHECKS[key], each) for key, each in options.items()}
        stated["may_remember"] = _varies(remember) or bool(asked["remember"].known)
        chosen = memorize(np.int64(0), name="chosen")
        operands = [chosen.previous, prompt, *asked.values(), *given.values()]
        replies = REPLIES.apply(operands, {**stated, "vocabulary": None, "context": None})
        ids, last, piece, positions, opens, settings, made, further = replies.outputs
        with open_scope("model", None, [piece]):
            for place, (port, value) in enumerate(given.items()):
                inputs[port] = EACH_STEP(
                    opens, FURTHER_INPUT(further, place=place, type=value.type)
                )
            logits, states = _step(where, replies, model, piece, positions, inputs)
        # The id comes only once every state has been fed, so the step is at rest by then.
        logits = along(logits, piece, *states, name="logits")
        if prompt.known is not None:
            _checked(where, lambda x: check_prompt(x, replies.attributes["vocabulary"]), prompt)
        is_greedy = not _varies(temperature) and asked["temperature"].known == 0
        uniform = constant(np.float64(0)) if is_greedy else numbered_uniform(made)
        chosen.feed(SAMPLE(logits, settings, uniform, name="sample"))
    return ids, last


def limit_steps(ids: Value, **limits: int | None) -> None:
    """A model tells the `generate` that calls it of its own `piece` or `context`."""
    if ids.node.operator is REPLIES:
        stated = dict(ids.node.attributes)
        for key, limit in limits.items():
            stated[key] = min(filter(None, [stated[key], limit]), default=None)
        ids.node.attributes = MappingProxyType(stated)


def once_per_reply(
    function: Callable[..., Mapping[str, Value]], inputs: Mapping[str, Any]
) -> Mapping[str, Value]:
    """`function(**inputs)`, which runs only once for each reply if these are further inputs."""
    held = {port: value.node for port, value in inputs.items() if _varies(value)}
    if not held or any(node.operator is not EACH_STEP for node in held.values()):
        return function(**inputs)
    opens = next(iter(held.values())).inputs[0]
    results = function(**{**inputs, **{port: node.inputs[1] for port, node in held.items()}})
    return {port: EACH_STEP(opens, value) for port, value in results.items()}


def _varies(given: Any) -> bool:
    return isinstance(given, Value) and given.node.operator is not CONSTANT


def _checked(where: str, check: Callable[[Any], Any], given: Any) -> Value:
    if _varies(given):
        return as_value(given)
    try:
        token = np.array(
            check(given.node.attributes["token"] if isinstance(given, Value) else given)
        )
    except ValueError as error:
        raise GraphError(f"{where}: {error}") from None
    return constant(token)


def _step(
    where: str,
    replies: Node,
    model: Callable[..., Any],
    ids: Value,
    positions: Value,
    inputs: Mapping[str, Any],
) -> tuple[Value, list[Value]]:
    """The logits of the last position, and what the model's states are fed."""
    positions = check_size(positions, 0, dims_of(ids)[0], "positions", "like the ids")
    lifted = {port: as_value(x) if isinstance(x, np.ndarray) else x for port, x in inputs.items()}
    try:
        signature_of(model).bind(ids, positions, **lifted)
    except TypeError as error:
        raise GraphError(
            f"{where}: the model cannot be called with ids, positions and the further inputs "
            f"{list(inputs)}: {error}; the options of generate are {list(CHECKS)}"
        ) from None
    logits = model(ids, positions, **lifted)
    logits = as_value(logits) if isinstance(logits, np.ndarray) else logits
    if not isinstance(logits, Value) or logits.type.shape == ():
        found = logits.type if isinstance(logits, Value) else type(logits).__name__
        raise GraphError(
            f"{where}: expected the model to return one value of logits, with the vocabulary on "
            f"its last axis, got {found}"
        )
    if logits.type.shape is not None:
        limit_steps(ids, vocabulary=logits.shape[-1])
        logits = logits[(-1,) * (logits.ndim - 1)] if logits.ndim > 1 else logits
    nodes = _members(replies, [logits.node])
    _check_pace(where, replies, nodes)
    states = [n.outputs[CURRENT] for n in nodes if n.operator is MEMORIZE and n.inputs[FED:]]
    return logits, states


def _members(replies: Node, ends: Iterable[Node]) -> list[Node]:
    """The nodes that the model has added to the graph."""
    scope = CURRENT_SCOPE.get()
    assert scope is not None
    nodes = dict.fromkeys([*replies.owner.nodes, *(n for end in ends for n in end.owner.nodes)])
    return [node for node in nodes if scope.label in node.label.lineage]


def _check_pace(where: str, replies: Node, nodes: Sequence[Node]) -> None:
    inside, is_kept = {replies, *nodes}, replies.inputs[REPLIES.inputs.index("remember")].known
    for node in nodes:
        for value in node.inputs:
            if not (value.node in inside or value.node.is_static):
                raise GraphError(
                    f"{where}: the model reads {value.path!r} from outside, which has no token for "
                    "each step; pass it to generate by name, and the model gets it as an argument"
                )
        is_first_only = node.operator is MEMORIZE and not node.inputs[INITIAL].node.is_static
        if is_first_only and not is_kept:
            raise GraphError(
                f"{where}: {node} would start every reply from the first reply's token; start it "
                "from a constant, and read ops.where(positions[0] == 0, start, state.previous)"
            )
