"""Branches and loops. Each calls its functions once, on values, to build its bodies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dataflow.errors import GraphError
from dataflow.flow.control.operators import CASE, COND, SCAN, WHILE_LOOP, result_types, row_type
from dataflow.flow.control.runs import CaseRun
from dataflow.flow.control.trees import LEAF, flatten, unflatten
from dataflow.graph.bodies import BodySet
from dataflow.graph.graph import Graph
from dataflow.graph.names import user_line
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator, as_value, constant
from dataflow.graph.signatures import signature_of
from dataflow.graph.types import TokenType, declare_count

Function = Callable[..., Any]
Build = Callable[[list[Value]], list[Any]]

MAX_ITERATIONS = 1_000_000


def cond(
    pred: Any,
    true_fn: Function,
    false_fn: Function,
    *operands: Any,
    varying_shapes: bool = False,
    name: str | None = None,
) -> Any:
    """For each token of `pred`, give `true_fn(*operands)` or `false_fn(*operands)`.

    Only the chosen branch runs. Both must give the same types, unless `varying_shapes` is set.
    """
    branches = {"true": true_fn, "false": false_fn}
    return _branch(COND, as_value(pred), branches, operands, varying_shapes, name)


def case(
    index: Any,
    fns: Sequence[Function],
    *operands: Any,
    varying_shapes: bool = False,
    name: str | None = None,
) -> Any:
    """For each token of `index`, give `fns[index](*operands)`. An index out of range fails."""
    where, selector = _place(CASE, name), as_value(index)
    if not isinstance(fns, Sequence) or not fns:
        raise GraphError(f"{where}: expected a list of one or more functions, got {fns!r}")
    if selector.known is not None and selector.node.is_static:
        try:
            CaseRun.choose(selector.known, len(fns))
        except (IndexError, TypeError) as error:
            raise GraphError(f"{where}: {error}") from None
    branches = {f"branch{number}": function for number, function in enumerate(fns)}
    return _branch(CASE, selector, branches, operands, varying_shapes, name)


def while_loop(
    cond_fn: Function,
    body_fn: Function,
    *carried: Any,
    max_iterations: int = MAX_ITERATIONS,
    varying_shapes: bool = False,
    name: str | None = None,
) -> tuple[Any, ...]:
    """For each token, repeat `carried = body_fn(*carried)` while `cond_fn(*carried)` holds.

    A firing fails if it needs more than `max_iterations`. The body must keep the carried types,
    unless `varying_shapes` is set.
    """
    where = _place(WHILE_LOOP, name)
    limit = declare_count(f"{where}: max_iterations=", max_iterations, least=0)
    initial, outline = _values(carried)

    def condition(state: list[Value]) -> list[Any]:
        leaves, given = flatten(call_body(where, "cond_fn", cond_fn, unflatten(outline, state)))
        _check_outline(where, "cond_fn", LEAF, given)
        return leaves

    def step(state: list[Value]) -> list[Any]:
        returned = call_body(where, "body_fn", body_fn, unflatten(outline, state))
        if len(carried) == 1 and flatten(returned)[1] == outline[0]:
            returned = (returned,)
        elif returned is None and not carried:
            returned = ()
        return _next_state(where, outline, returned, state)

    types = [value.type for value in initial]
    bodies = _trace_loop(step, types, [], varying_shapes)
    bodies.trace("condition", condition)
    (body, test), captures = bodies.close()
    attributes = {"bodies": (test, body), "carried": len(initial), "max_iterations": limit}
    return tuple(unflatten(outline, WHILE_LOOP.apply(initial + captures, attributes, name).outputs))


def scan(
    body_fn: Function,
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    varying_shapes: bool = False,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = body_fn(carry, x)` for each slice x of `xs` along axis 0.

    It gives the last carry and the stacked ys. With `reverse` it goes from the last slice to the
    first, and each y stays at its slice's place. With no `xs`, it makes `length` steps.
    """
    where = _place(SCAN, name)
    (initial, outline), (sequences, x_outline) = _values(init), _values(xs)
    if length is not None or not sequences:
        length = declare_count(f"{where}: with no xs, or to check them, length=", length, least=0)
    y_outlines = []

    def step(given: list[Value]) -> list[Any]:
        state, rows = given[: len(initial)], given[len(initial) :]
        arguments = unflatten(outline, state), unflatten(x_outline, rows)
        returned = call_body(where, "body_fn", body_fn, arguments)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise GraphError(
                f"{where}: expected (carry, y) from body_fn, got {flatten(returned)[1]}; "
                "return None as y if there is nothing to stack"
            )
        ys, y_outline = flatten(returned[1])
        y_outlines.append(y_outline)
        return _next_state(where, outline, returned[0], state) + ys

    types, row_types = [value.type for value in initial], _row_types(where, sequences)
    bodies, captures = _trace_loop(step, types, row_types, varying_shapes).close()
    counts = {"carried": len(initial), "scanned": len(sequences), "length": length}
    attributes = {"bodies": bodies, **counts, "reverse": bool(reverse)}
    results = SCAN.apply(initial + sequences + captures, attributes, name).outputs
    return unflatten(outline, results), unflatten(y_outlines[-1], results[len(initial) :])


def _row_types(where: str, sequences: list[Value]) -> list[TokenType]:
    try:
        return [row_type(sequence.type) for sequence in sequences]
    except GraphError as error:
        raise GraphError(f"{where}: {error}") from None


def _branch(
    operator: Operator,
    selector: Value,
    functions: Mapping[str, Function],
    operands: Sequence[Any],
    varying_shapes: bool,
    name: str | None,
) -> Any:
    where = _place(operator, name)
    values, outline = _values(operands)
    outlines: list[Any] = []

    def build(role: str, given: list[Value]) -> list[Any]:
        title = f"branch {role!r}"
        leaves, shape = flatten(call_body(where, title, functions[role], unflatten(outline, given)))
        outlines.append(shape)
        _check_outline(where, title, outlines[0], shape)
        return leaves

    traced = BodySet(values)
    for role in functions:
        traced.trace(role, functools.partial(build, role))
    bodies, captures = traced.close()
    columns = zip(*map(result_types, bodies), strict=True)
    types = tuple(_result_type(column, varying_shapes) for column in columns)
    attributes = {"bodies": bodies, "types": types}
    node = operator.apply([selector, *values, *captures], attributes, name)
    return unflatten(outlines[0], node.outputs)


def _result_type(given: Sequence[TokenType], varying_shapes: bool) -> TokenType:
    """Types that disagree are left for the operator's rule to report."""
    first, *others = [type_ for type_ in given if type_.dtype is not object] or given
    if not (varying_shapes or all(a.overlaps(b) for a in given for b in given)):
        return next(a for a in given if not all(map(a.overlaps, given)))
    if any(first.dtype != other.dtype for other in others):
        return first
    return functools.reduce(TokenType.widened, given)


def _trace_loop(
    step: Build, carried: list[TokenType], rows: list[TokenType], varying_shapes: bool
) -> BodySet:
    """With `varying_shapes`, trace again with wider types until the body keeps them."""
    while True:
        bodies = BodySet([*carried, *rows])
        widened = _widened(carried, bodies.trace("body", step))
        if not varying_shapes or widened == carried:
            return bodies
        carried = widened


def _widened(carried: list[TokenType], body: Graph) -> list[TokenType]:
    def widen(held: TokenType, given: TokenType) -> TokenType:
        if given.dtype is object:  # nothing is known of it, and its dtype is checked as it runs
            return TokenType(None, held.dtype)
        return held.widened(given) if held.dtype == given.dtype else held

    return list(map(widen, carried, result_types(body)))


def _next_state(where: str, outline: Any, returned: Any, state: list[Value]) -> list[Any]:
    leaves, given = flatten(returned)
    _check_outline(where, "body_fn", outline, given)
    return list(map(_adapted, leaves, state))


def _adapted(leaf: Any, held: Value) -> Any:
    """A Python number takes the precision of the value that it replaces."""
    kinds = {int: "iufc", float: "fc"}.get(type(leaf), "")
    return constant(leaf, held.dtype) if held.type.is_array and held.dtype.kind in kinds else leaf


def _check_outline(where: str, title: str, expected: Any, given: Any) -> None:
    if given != expected:
        raise GraphError(
            f"{where}: expected {title} to return {expected}, got {given}; "
            "return the same number of values, nested in the same way. To pass a list or dict "
            "as one token, write graph.constant(data, object)"
        )


def call_body(where: str, title: str, function: Function, arguments: Sequence[Any]) -> Any:
    if not callable(function):
        raise GraphError(f"{where}: expected a function as {title}, got {function!r}")
    if hasattr(function, "operator"):  # it checks its own ports, which are not its parameters
        return function(*arguments)
    try:
        signature_of(function).bind(*arguments)
    except TypeError as error:
        raise GraphError(
            f"{where}: {title} is called with {len(arguments)} argument(s): {error}"
        ) from None
    except ValueError:  # a built-in function may have no signature
        pass
    return function(*arguments)


def _values(tree: Any) -> tuple[list[Value], Any]:
    leaves, outline = flatten(tree)
    return list(map(as_value, leaves)), outline


def _place(operator: Operator, name: str | None) -> str:
    return f"node {name or operator.name!r} ({user_line()})"
