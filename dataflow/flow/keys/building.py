"""`keyed`, and the operator of its node.

The node's inputs are the key, the time if there is one, and its body's inputs. Its outputs are the
key and the body's results, or none if the body has no result. Unlike that of a branch or a loop,
the body is a whole graph, whose nodes may take and give tokens at any rate.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.flow.control.building import call_body
from dataflow.flow.control.operators import BodyOperator, check_body_inputs, result_types
from dataflow.flow.control.trees import flatten, unflatten
from dataflow.flow.definition import PythonOperator, is_recorded
from dataflow.flow.event_time import declare_durations
from dataflow.flow.time_windows import TIME_WINDOW
from dataflow.flow.timing import DROP_OLDEST, INTERRUPT, LATEST, MERGE
from dataflow.graph.bodies import BodySet, live_nodes
from dataflow.graph.graph import Graph
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, Rates, Value, nested_nodes
from dataflow.graph.operator import as_value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType, declare_count
from dataflow.reach import reachable

KEY, TIME = 0, 1
MAX_KEYS = 1_000_000


def keyed(
    function: Callable[..., Any],
    *operands: Any,
    key: Any,
    time: Any = None,
    idle: float | timedelta | None = None,
    max_jump: float | timedelta | None = None,
    max_keys: int = MAX_KEYS,
    name: str | None = None,
) -> Any:
    """Run `function(*operands)` for each key alone, and give `(keys, results)`.

    `key` has a token for each token of the operands. Each result comes beside its key, in the order
    of the tokens that caused them. A function that returns nothing gives None.

    With `time`, a key is flushed and forgotten once the greatest time so far has moved on by `idle`
    since its last token. A lone time that is more than `max_jump` ahead does not count.
    The stream fails if it would hold more than `max_keys` keys.
    """
    where = f"node {name or KEYED.name!r} ({user_line()})"
    if (time is None) != (idle is None):
        raise GraphError(
            f"{where}: expected time= and idle= together, got one of them; "
            "a key is forgotten once the times have moved on by idle="
        )
    if time is None and max_jump is not None:
        raise GraphError(f"{where}: max_jump= needs time= and idle=; give them, or leave it out")
    dated, ticks = declare_durations(where, idle=idle, max_jump=max_jump)
    for option in (option for option, tick in ticks.items() if tick == 0):
        raise GraphError(f"{where}: expected {option}= above zero, got 0")
    limit = declare_count(f"{where}: max_keys=", max_keys)
    steering = [as_value(key)] if time is None else [as_value(key), as_value(time)]
    leaves, outline = flatten(operands)
    values, outlines = list(map(as_value, leaves)), []

    def build(given: list[Value]) -> list[Any]:
        results, returned = flatten(
            call_body(where, "function", function, unflatten(outline, given))
        )
        outlines.append(returned)
        return results

    traced = BodySet(values)
    traced.trace("body", build)
    bodies, captures = traced.close()
    attributes = {"bodies": bodies, "max_keys": limit, "dated": dated, **ticks}
    outputs = KEYED.apply([*steering, *values, *captures], attributes, name).outputs
    return (outputs[KEY], unflatten(outlines[0], outputs[KEY + 1 :])) if outputs else None


def first_operand(attributes: Mapping[str, Any]) -> int:
    """The input port at which the body's inputs begin."""
    return KEY + 1 if attributes["idle"] is None else TIME + 1


def waits(body: Graph) -> bool:
    records = (node.operator for node in nested_nodes(live_nodes(body)))
    return any(isinstance(each, PythonOperator) and each.definition.waits for each in records)


@attrs.frozen(eq=False)
class KeyedOperator(BodyOperator):
    def variant(self, attributes: Mapping[str, Any]) -> KeyedOperator:
        (body,) = attributes["bodies"]
        nodes = live_nodes(body)
        results = tuple(f"result{number}" for number in range(len(body.outputs)))
        is_timed = waits(body) or any(n.operator in (MERGE, LATEST, DROP_OLDEST) for n in nodes)
        return attrs.evolve(
            self,
            inputs=(*("key", "time")[: first_operand(attributes)], "*operand"),
            outputs=("key", *results) if results else (),
            runs_user_code=any(node.operator.runs_user_code for node in nodes),
            pure=not (is_timed or any(map(is_recorded, nodes))),
            binds_late=any(node.operator.binds_late for node in nodes),
        )

    def _infer(self, node: Node) -> tuple[TokenType, ...]:
        first, (body,) = first_operand(node.attributes), node.bodies
        steering, operands = node.inputs[:first], node.inputs[first:]
        check_body_inputs(node.bodies, [value.type for value in operands])
        for port, value in zip(self.inputs, steering, strict=False):
            if value.node.is_static:
                raise GraphError(
                    f"expected a {port} for each token, got a constant or parameter; "
                    f"give {port}= a value of the graph, such as an input"
                )
            if value.type.is_array and value.type.shape:
                raise GraphError(
                    f"expected one {port} for each token, got {value.type}; "
                    "pick one element, or make a tuple of them in a Python node"
                )
        if all(value.node.is_static for value in operands):
            raise GraphError(
                "expected a stream of tokens for its function, got none; pass one after the "
                "function, as in flow.keyed(function, x, key=key)"
            )
        for member in nested_nodes(body.nodes):
            if member.operator is INTERRUPT:
                raise GraphError(f"{member} cannot interrupt for one key alone; move it outside")
        _check_results_in_step(body)
        return (steering[KEY].type, *result_types(body)) if body.outputs else ()


def _check_results_in_step(body: Graph) -> None:
    """Results are joined, so windows returned beside late tokens would wait for those."""

    def sources(value: Value) -> Sequence[Value]:
        return value.node.inputs

    origins = [set(reachable([result], sources)) for result in body.outputs.values()]
    for member in (node for node in body.nodes if node.operator is TIME_WINDOW):
        reads = {tuple(value in each for value in member.outputs) for each in origins}
        if {(True, False), (False, True)} <= reads:
            raise GraphError(
                f"its function's results are joined in step, but the windows and the late tokens "
                f"of {member} do not come in pairs; give the late ones to a sink in the function, "
                "or return flow.merge of the two"
            )


KEYED = register(
    KeyedOperator(
        "keyed",
        ("key", "*operand"),
        lambda *types, **attributes: (),
        rates=lambda node: Rates((1,) * len(node.inputs), (None,) * len(node.outputs)),
    )
)
