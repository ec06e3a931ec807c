"""`@df.operator`: a Python function, generator or class as a node."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.actors.limits import Limit
from dataflow.actors.policy import Policy
from dataflow.actors.values import is_atom, is_other
from dataflow.errors import GraphError
from dataflow.flow import connectors
from dataflow.flow.definition import Definition, PythonOperator
from dataflow.flow.inspection import is_async, is_generator, takes, without_context
from dataflow.graph.meta import bind_ports
from dataflow.graph.names import user_line
from dataflow.graph.node import Value
from dataflow.graph.operator import CONSTANT, constant
from dataflow.graph.types import ANY, TokenType, declare_count, declare_type


def operator(
    code: Callable[..., Any] | None = None,
    /,
    *,
    outputs: Sequence[str] | Mapping[str, Mapping[str, Any] | None] = ("output",),
    shape: Iterable[int | None] | None = None,
    dtype: Any = None,
    state: Sequence[str] | None = None,
    pure: bool | None = None,
    streaming: bool = False,
    blocking: bool = False,
    threads: int = 16,
    concurrency: int = 1,
    batch: int | None = None,
    batch_wait: float | None = None,
    limit: Limit | None = None,
    timeout: float | None = None,
    retries: int = 0,
    retry_if: Callable[[Exception], Any] | tuple[type[Exception], ...] | None = None,
    backoff: float = 0.1,
    fallback: Callable[..., Any] | None = None,
    restarts: int = 0,
    gradient: Callable[..., Any] | Mapping[Any, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Make a function, generator, `async def`, async generator or class usable as a node.

    Its parameters are its ports, but for `context`, which gets the stream's. A class is made once
    for each stream, fires through `__call__`, and may have `open`, `flush` and `close`. To take
    part in checkpoints, a source has `read` in place of `__call__`, and a sink has `commit`.

    `outputs` names the ports, and may map each to `{"shape": ..., "dtype": ...}`; `shape` and
    `dtype` declare a lone one. With none, the node is a sink. `state` names the attributes that
    hold a class's state. With `streaming`, an async generator gets its inputs as async iterators.

    `blocking` runs it in one of its own `threads`, and `concurrency` overlaps its firings. Each
    attempt waits for its turn at `limit`. A firing that fails or exceeds `timeout` seconds gets
    `retries`, after up to `backoff` seconds that double each time. `retry_if` picks the errors: it
    is their classes, or a function of the error that returns True, False or the seconds to wait.
    Then it gives `fallback(error, *inputs)`, and the node is remade up to `restarts` times.

    With `batch`, a function gets a list for each input and returns a list. Up to that many firings
    of any streams share a call, and wait at most `batch_wait` seconds (0.005) for company.

    `gradient` takes a gradient for each output, then any inputs and outputs that it needs, by their
    port names, and returns a gradient for each input. It may be a dict of such functions by input.
    """

    def decorate(code: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(code):
            raise GraphError(
                f"df.operator ({user_line()}) takes a function or a class, got {code!r}; "
                "give its options by keyword"
            )
        title = getattr(code, "__name__", type(code).__name__).strip("<>")
        where = f"operator {title!r} ({user_line()})"
        policy = Policy(
            blocking=blocking,
            threads=declare_count(f"{where}: threads=", threads),
            concurrency=declare_count(f"{where}: concurrency=", concurrency),
            timeout=None if timeout is None else _seconds(f"{where}: timeout=", timeout),
            retries=declare_count(f"{where}: retries=", retries, least=0),
            backoff=0.0 if backoff == 0 else _seconds(f"{where}: backoff=", backoff),
            fallback=fallback,
            restarts=declare_count(f"{where}: restarts=", restarts, least=0),
            retry_if=None if retry_if is None else _error_test(f"{where}: retry_if=", retry_if),
            limit=limit,
            **_batch_options(where, batch, batch_wait),
        )
        types = _output_types(where, outputs, shape, dtype)
        names = None if state is None else _names(f"{where}: state=", state)
        definition = Definition(title, code, types, policy, names, pure, streaming)
        definition = connectors.recognised(where, definition)
        definition.check(where)
        definition = definition.with_gradient(where, gradient)
        return _configurable(definition) if inspect.isclass(code) else _callable(definition)

    return decorate if code is None else decorate(code)


def _configurable(definition: Definition) -> Callable[..., Any]:
    signature = without_context(definition.code)

    @functools.wraps(definition.code, updated=())
    def configure(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            problem = str(error)
        else:
            if not any(isinstance(each, Value) for each in (*args, *kwargs.values())):
                return _callable(definition.configured(args, kwargs))
            problem = "it got a value of the graph"
        raise GraphError(
            f"{definition.title} ({user_line()}): {problem}; a class takes its settings first "
            f"and then its inputs, as in {definition.title}{signature}(x)"
        )

    return configure


def _callable(definition: Definition) -> Callable[..., Any]:
    signature = definition.ports
    record = PythonOperator(
        definition.title,
        tuple(signature.parameters),
        lambda *_, **__: connectors.output_types(definition),
        outputs=tuple(definition.outputs),
        behavior=definition.behavior,
        rates=definition.rates,
        gradient=definition.gradient,
        runs_user_code=True,
        pure=definition.is_pure(as_source=False),
        definition=definition,
    )

    @functools.wraps(definition.code, updated=())
    def call(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
        bound = bind_ports(definition.title, signature, args, kwargs)
        given = [*bound.args, *bound.kwargs.values()]
        operands = list(map(_operand, given))
        _check_fallback(definition, len(operands))
        attributes: dict[str, Any] = {"keywords": tuple(bound.kwargs)} if bound.kwargs else {}
        if shared := tuple(port for port, each in enumerate(given) if _is_shared(each)):
            attributes["shared"] = shared
        values = connectors.add_nodes(record, operands, attributes, name)
        return values[0] if len(values) == 1 else values or None

    call.operator = record  # type: ignore[attr-defined]
    return call


def _check_fallback(definition: Definition, inputs: int) -> None:
    """Otherwise the mistake would show only at the first failure, in production."""
    fallback = definition.policy.fallback
    if fallback is not None and not takes(fallback, 1 + inputs):
        raise GraphError(
            f"{definition.title} ({user_line()}): fallback= is called with the error and the "
            f"node's {inputs} input(s), but takes {without_context(fallback)}; "
            "write it as `lambda error, *inputs: ...`"
        )


def _operand(argument: Any) -> Any:
    """Python's own values reach Python code as they are."""
    if isinstance(argument, Value | np.ndarray):
        return argument
    return CONSTANT(token=argument) if _is_shared(argument) else constant(argument, object)


def _is_shared(argument: Any) -> bool:
    """Whether it is plain data, which would be copied if it were a value of the graph."""
    return not (isinstance(argument, Value | np.ndarray) or is_atom(argument) or is_other(argument))


def _seconds(where: str, seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise GraphError(f"{where} must be a positive number of seconds, got {seconds!r}")
    return seconds


def _batch_options(where: str, batch: int | None, wait: float | None) -> dict[str, Any]:
    if batch is None and wait is not None:
        raise GraphError(f"{where}: batch_wait= is how long a batch gathers; give batch= too")
    options: dict[str, Any] = {}
    if batch is not None:
        options["batch"] = declare_count(f"{where}: batch=", batch)
    if wait is not None:
        if isinstance(wait, bool) or not (isinstance(wait, int | float) and 0 <= wait < math.inf):
            raise GraphError(
                f"{where}: batch_wait= must be 0 or more seconds, and finite, got {wait!r}"
            )
        options["batch_wait"] = wait
    return options


def _error_test(where: str, given: Any) -> Callable[[Exception], Any]:
    classes = given if isinstance(given, tuple) else (given,)
    if classes and all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
        return lambda error: isinstance(error, classes)
    is_function = callable(given) and not inspect.isclass(given) and takes(given, 1)
    if not is_function or is_async(given) or is_generator(given):
        raise GraphError(
            f"{where} takes a plain function of the error, or an exception class or a tuple of "
            f"them, got {given!r}"
        )
    test: Callable[[Exception], Any] = given
    return test


def _names(where: str, names: Iterable[str]) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (0,)
    if not all(isinstance(name, str) for name in listed) or len(set(listed)) < len(listed):
        raise GraphError(f"{where} must be a tuple of distinct names such as ('a',), got {names!r}")
    return tuple(map(str, listed))


def _output_types(where: str, outputs: Any, shape: Any, dtype: Any) -> dict[str, TokenType]:
    names = _names(f"{where}: outputs=", outputs)
    declared = dict(outputs) if isinstance(outputs, Mapping) else dict.fromkeys(names)
    if shape is not None or dtype is not None:
        if len(names) != 1:
            raise GraphError(
                f"{where}: shape= and dtype= describe one output, and it has {len(names)}; "
                "write outputs={'name': {'shape': ..., 'dtype': ...}, ...}"
            )
        declared[names[0]] = {"shape": shape, "dtype": dtype}
    return {name: _declared(f"{where}, output {name!r}", each) for name, each in declared.items()}


def _declared(where: str, declared: Any) -> TokenType:
    if declared is None:
        return ANY
    if not isinstance(declared, Mapping) or not set(declared) <= {"shape", "dtype"}:
        raise GraphError(f"{where}: expected {{'shape': ..., 'dtype': ...}}, got {declared!r}")
    dtype = declared.get("dtype")
    return declare_type(where, declared.get("shape"), "float32" if dtype is None else dtype)
