"""What kind of code a Python node is, and which behavior runs it."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import attrs
from trio.lowlevel import disable_ki_protection

from dataflow.actors.actor import Actor
from dataflow.actors.awaiting import Awaiting, Streaming
from dataflow.actors.batched import Batched, SharedCalls
from dataflow.actors.behavior import NOTHING, Behavior, Claim, Filtering, Row, Traits, by_port
from dataflow.actors.calling import Inline
from dataflow.actors.limits import Limit
from dataflow.actors.policy import Code, Methods, OutputError, Policy, own_tokens
from dataflow.actors.state import DeclaredState
from dataflow.actors.threads import Threads
from dataflow.actors.values import ATOMS, seal, unshare
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError, InputError
from dataflow.flow import inspection
from dataflow.flow.sinks import committing
from dataflow.flow.sources import ReadingInline, ReadingInTask
from dataflow.graph.gradient import Declared, declare_gradient
from dataflow.graph.node import Node, Rates
from dataflow.graph.operator import CONSTANT, Operator
from dataflow.graph.tokens import conform
from dataflow.graph.types import ANY, TokenType

_HOOKS = ("open", "flush", "close")
_FIXED_PORTS = {"read": inspect.Signature(), "commit": inspect.signature(lambda *inputs: None)}
_DEFERRED = (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)
_NO_TOKENS = frozenset((type(NOTHING), *_DEFERRED))


@attrs.frozen(eq=False, slots=False)
class Definition:
    title: str
    code: Callable[..., Any]
    outputs: Mapping[str, TokenType]
    policy: Policy
    state: tuple[str, ...] | None
    pure: bool | None
    streaming: bool
    settings: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    gradient: Declared | None = None
    is_inlined: bool = False
    """It is an actor in a body, so each firing must give a token. A sink gives None."""
    is_paced: bool = False
    """Its last input only says when to fire, and reaches neither its code nor its fallback."""
    entry: str = "__call__"
    """The method that a class fires through. `sources.py` has `read`, and `sinks.py` `commit`."""

    def configured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Definition:
        return attrs.evolve(self, settings=(args, kwargs))

    def with_gradient(self, where: str, gradient: Any) -> Definition:
        if gradient is None:
            return self
        has_state = self.is_class and (self.state != () or "flush" in self.functions)
        if has_state or self.is_generator or self.streaming or self.policy.fallback:
            raise GraphError(
                f"{where}: gradient= needs each result to be a function of one firing's inputs, "
                "so no generator, flush, fallback= or state; keep the state in a flow.memorize, "
                "and give a class state=()"
            )
        ports = list(self.ports.parameters)
        return attrs.evolve(
            self, gradient=declare_gradient(where, gradient, ports, [*self.outputs])
        )

    @functools.cached_property
    def is_class(self) -> bool:
        return inspect.isclass(self.code)

    @functools.cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """All of the user's code that may be called, by the name of its role."""
        if not self.is_class:
            return {"__call__": self.code}
        found = {name: getattr(self.code, name, None) for name in ("__init__", *self._hooks)}
        found["__call__"] = getattr(self.code, self.entry, None)
        return {name: each for name, each in found.items() if inspect.isroutine(each)}

    @property
    def _hooks(self) -> tuple[str, ...]:
        return (*_HOOKS, "committed") if self.entry == "commit" else _HOOKS

    @functools.cached_property
    def with_context(self) -> frozenset[str]:
        return frozenset(n for n, each in self.functions.items() if inspection.has_context(each))

    @functools.cached_property
    def is_async(self) -> bool:
        return any(map(inspection.is_async, [*self.functions.values(), self.policy.fallback]))

    @functools.cached_property
    def is_generator(self) -> bool:
        return inspection.is_generator(self.functions["__call__"])

    @functools.cached_property
    def is_lone_object(self) -> bool:
        """Whether it has one output, of any type."""
        return list(self.outputs.values()) == [ANY]

    @functools.cached_property
    def gives_several_objects(self) -> bool:
        return len(self.outputs) > 1 and all(each == ANY for each in self.outputs.values())

    @functools.cached_property
    def is_coroutine(self) -> bool:
        return inspect.iscoroutinefunction(self.functions["__call__"])

    @functools.cached_property
    def yields(self) -> bool:
        return any(map(inspection.is_generator, self.functions.values()))

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it is a synchronous function under no policy."""
        return self.policy == Policy() and not (self.is_class or self.is_async or self.is_generator)

    @property
    def ports(self) -> inspect.Signature:
        return _FIXED_PORTS.get(self.entry) or inspection.ports_of(self.code)

    @property
    def waits(self) -> bool:
        """Whether a firing may have to wait: for its own code, its turn, or between retries."""
        policy = self.policy
        pauses = policy.retries and (policy.backoff or policy.retry_if)
        return self.is_async or policy.blocking or bool(pauses or policy.limit or policy.batch)

    def is_pure(self, *, as_source: bool) -> bool:
        """Whether replay may call it, and needs no record of what it gave."""
        policy = self.policy
        is_timed = policy.timeout or policy.retries or policy.limit or policy.batch
        if self.streaming or is_timed or policy.concurrency > 1:
            return False  # timing enters, whatever it declares
        if self.pure is not None:
            return self.pure
        return not (self.is_async or policy.blocking or self.with_context or as_source)

    def check(self, where: str) -> None:
        if self.is_class and self.entry == "__call__" and not inspection.has_call_method(self.code):
            raise GraphError(
                f"{where}: a class needs a __call__ method that takes its inputs; "
                "a source may have `read` in its place, and a sink `commit`"
            )
        for is_wrong, problem in (
            *self._code_problems(),
            *self._batch_problems(),
            *self._option_problems(),
        ):
            if is_wrong:
                raise GraphError(f"{where}: {problem}")

    def _code_problems(self) -> list[tuple[Any, str]]:
        functions = self.functions
        return [
            ("name" in self.ports.parameters, "a port cannot be called `name`; rename it"),
            (
                any(map(inspection.context_is_in_the_way, functions.values())),
                "`context` is given by keyword; put it last, as in (x, *, context)",
            ),
            (
                any(inspection.is_generator(functions.get(hook)) for hook in ("open", "close")),
                "`open` and `close` cannot yield; give tokens from `__call__` or `flush`",
            ),
            (
                self.streaming and "flush" in functions,
                "a streaming node is never flushed; yield the rest after its loop over the input",
            ),
        ]

    def _batch_problems(self) -> list[tuple[Any, str]]:
        if self.policy.batch is None:
            return []
        shared = "with batch=, one call serves many streams, so"
        return [
            (
                self.is_class,
                f"{shared} it cannot be a class, which is made for each; use a function",
            ),
            (
                self.with_context,
                f"{shared} it takes no `context`; give it a client as a global or in a closure",
            ),
            (
                self.is_generator or self.streaming,
                f"{shared} it cannot yield or stream; return a list, with an item for each token",
            ),
            (self.policy.restarts, f"{shared} it has nothing to restart; use fallback="),
            (not self.ports.parameters, "batch= gathers a node's inputs, and it has none"),
        ]

    def _option_problems(self) -> list[tuple[Any, str]]:
        policy, is_async = self.policy, inspection.is_async(self.functions["__call__"])
        overlaps = policy.concurrency > 1
        is_supervised = policy.timeout or policy.retries or policy.fallback or policy.limit
        return [
            (
                (policy.timeout or overlaps) and not (is_async or policy.blocking),
                "timeout= and concurrency= need a node that waits, and this one holds the event "
                "loop; make it `async def`, or add blocking=True",
            ),
            (
                policy.blocking and is_async,
                "blocking=True is for synchronous code, and this is async; leave it out",
            ),
            (
                overlaps and self.is_class and self.state != (),
                "concurrency= needs a node with no state; declare state=() if it has none",
            ),
            (
                overlaps and policy.restarts,
                "a node cannot restart under its other firings; with concurrency=, use fallback=",
            ),
            (self.state and not self.is_class, "state= names attributes of a class; make it one"),
            (
                policy.fallback is not None and not callable(policy.fallback),
                f"fallback= must be a function of the error and inputs, got {policy.fallback!r}",
            ),
            (
                self.streaming and not (is_async and (self.is_generator or not self.outputs)),
                "streaming=True needs an async generator, or an `async def` with outputs=()",
            ),
            (
                self.streaming and (overlaps or is_supervised),
                "a streaming node has one firing, whose input cannot be given again, so it takes "
                "no timeout=, retries=, fallback=, limit= or concurrency=; use restarts=",
            ),
            (
                policy.retry_if is not None and not policy.retries,
                "retry_if= picks the errors to try again, and there are no retries; give retries=",
            ),
            (
                policy.limit is not None and not isinstance(policy.limit, Limit),
                f"limit= takes a df.Limit, got {policy.limit!r}; write df.Limit(concurrency=...) "
                "or df.Limit(per_second=...)",
            ),
        ]

    def rates(self, node: Node) -> Rates:
        """Any firing may give `NOTHING`, so no output has a fixed rate."""
        consume = (None if self.streaming else 1,) * len(node.inputs)
        finite = self.streaming or _is_source(node)
        return Rates(consume, (None,) * len(node.outputs), finite=finite, merging=self.streaming)

    def code_for(self, node: Node, environment: Environment) -> Code:
        keywords, policy = node.attributes.get("keywords", ()), self.policy
        if self.is_paced and policy.fallback is not None:
            policy = attrs.evolve(policy, fallback=_without_last(policy.fallback))
        return Code(
            node.path,
            policy,
            functools.partial(self._bind, keywords, environment.context),
            self.to_row,
            inputs=len(node.inputs),
            is_class=self.is_class,
            state=self.state,
            yields=self.yields,
            once=self.streaming or (self.is_generator and _is_source(node)),
            flushes="flush" in self.functions,
            closes="close" in self.functions,
            mutable=_mutable_ports(node),
            stream=environment.stream,
            seed=environment.seed,
        )

    def behavior(self, node: Node, environment: Environment) -> Behavior:
        if self.is_plain:
            call = self._function(node.attributes.get("keywords", ()), environment.context)
            return _PlainFunction(self, call, len(node.inputs), _mutable_ports(node))
        policy, host, code = self.policy, environment.host, self.code_for(node, environment)
        if host is None:  # in a body that runs within one actor, so the node does not wait
            return Inline(code, None)
        threads = (
            host.shared(node.path, functools.partial(Threads, policy.threads))
            if policy.blocking
            else None
        )
        if self.streaming:
            return Streaming(code, threads, host, [not v.node.is_static for v in node.inputs])
        needs_task = self.is_async or policy.concurrency > 1 or (self.yields and policy.limit)
        if policy.batch:
            parts = code, len(self.outputs), threads, host
            make = functools.partial(SharedCalls, *parts, needs_task=bool(needs_task))
            return Batched(code, threads, host, host.shared((node.path, id(self.code)), make))
        if self.entry == "commit":
            code = committing(code, environment, is_async=self.is_async)
        if needs_task or (self.waits and not host.is_static):
            return (ReadingInTask if self.entry == "read" else Awaiting)(code, threads, host)
        return (ReadingInline if self.entry == "read" else Inline)(code, threads)

    def to_row(self, result: Any) -> Row:
        """Check what the code gave, and make a token or `NOTHING` of it for each output."""
        if self.is_lone_object and type(result) not in _NO_TOKENS:
            return (result if type(result) in ATOMS else seal(result),)
        count = len(self.outputs)
        if isinstance(result, _DEFERRED):
            getattr(result, "close", lambda: None)()
            raise OutputError(
                f"it gave a {type(result).__name__} as a token; write the node itself with "
                "`async def` or `yield`"
            )
        if self.is_inlined and count:
            _check_one_each(result if count > 1 and isinstance(result, tuple) else (result,))
        if result is NOTHING or not count:
            return (None,) if self.is_inlined else (NOTHING,) * count
        if count > 1 and not (isinstance(result, tuple) and len(result) == count):
            got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise OutputError(
                f"expected a tuple for its {count} outputs {tuple(self.outputs)}, got {got}; "
                "put df.NOTHING for an output that gets no token"
            )
        tokens = zip(self.outputs.items(), result if count > 1 else (result,), strict=True)
        try:
            return [
                token if token is NOTHING else conform(f"its output {name!r}", type_, token)
                for (name, type_), token in tokens
            ]
        except InputError as error:
            raise OutputError(str(error)) from None

    def _function(self, keywords: Sequence[str], context: Any) -> Callable[..., Any]:
        call = functools.partial(self.code, context=context) if self.with_context else self.code
        return self._taking_tokens(call, keywords) if keywords or self.is_paced else call

    def _taking_tokens(
        self, function: Callable[..., Any], keywords: Sequence[str]
    ) -> Callable[..., Any]:
        function = _by_keyword(function, keywords)
        return _without_last(function) if self.is_paced else function

    def _bind(self, keywords: Sequence[str], context: Any) -> Methods:
        def given_context(role: str, function: Any) -> Any:
            if role in self.with_context:
                return functools.partial(function, context=context)
            return function

        if not self.is_class:
            return Methods(self._function(keywords, context), is_coroutine=self.is_coroutine)
        args, kwargs = self.settings
        instance = given_context("__init__", self.code)(*args, **kwargs)
        state = DeclaredState(instance, self.state or (), (*args, *kwargs.values(), context))
        present = (name for name in self._hooks if name in self.functions)
        hooks = {name: given_context(name, getattr(instance, name)) for name in present}
        call = instance if self.entry == "__call__" else getattr(instance, self.entry)
        return Methods(
            self._taking_tokens(given_context("__call__", call), keywords),
            state,
            **hooks,
            is_coroutine=self.is_coroutine,
        )


@attrs.frozen(eq=False)
class PythonOperator(Operator):
    definition: Definition = attrs.field(kw_only=True)


def is_recorded(node: Node) -> bool:
    """Whether a recording holds the node's results, so that replay does not call it."""
    if not isinstance(node.operator, PythonOperator):
        return not node.operator.pure
    return not (node.outputs and node.operator.definition.is_pure(as_source=_is_source(node)))


class _PlainFunction(Filtering):
    """A synchronous function under no policy, which is called with nothing in between."""

    traits = Traits(gives_own_tokens=True)

    def __init__(
        self,
        definition: Definition,
        call: Callable[..., Any],
        inputs: int,
        mutable: tuple[int, ...],
    ) -> None:
        super().__init__(self._fire, inputs, len(definition.outputs))
        self._call, self._definition, self._shared = call, definition, mutable
        self._is_simple = inputs == 1 and definition.is_lone_object
        self._splits = inputs == 1 and definition.gives_several_objects

    def attach(self, actor: Actor) -> None:
        if self._shared:
            self._shared = actor.shared_among(self._shared)

    @disable_ki_protection
    def _fire(self, *tokens: Any) -> Row:
        return self._definition.to_row(self._call(*own_tokens(tokens, self._shared)))

    @disable_ki_protection
    def execute(self, claim: Claim) -> None:
        if not self._is_simple:
            return self._split(claim) if self._splits else super().execute(claim)
        results: list[Any] = []
        call, count = self._call, 0
        claim.outputs = (results,)
        try:
            for token in claim.tokens[0]:
                if count and perf_counter() > claim.deadline:
                    break
                result = call(unshare(token) if self._shared else token)
                if type(result) in ATOMS:
                    results.append(result)
                elif type(result) not in _NO_TOKENS:
                    results.append(seal(result))
                else:  # this refuses it, unless it is NOTHING outside a body
                    self._definition.to_row(result)
                count += 1
        finally:
            claim.taken = claim.fired = count

    def _split(self, claim: Claim) -> None:
        """As a node does that takes a record apart. A tuple of atoms is a row as it stands."""
        rows: list[Row] = []
        call, width, deadline, are_atoms = self._call, self.width, claim.deadline, ATOMS.issuperset
        try:
            for token in claim.tokens[0]:
                row = call(unshare(token) if self._shared else token)
                is_row = type(row) is tuple and len(row) == width and are_atoms(map(type, row))
                rows.append(row if is_row else self._definition.to_row(row))
                if perf_counter() > deadline:
                    break
        finally:
            claim.taken = claim.fired = len(rows)
            claim.outputs = by_port(rows)


def _mutable_ports(node: Node) -> tuple[int, ...]:
    ports: tuple[int, ...] = ()
    for port, value in enumerate(node.inputs):
        if value.type.dtype is object and not (
            value.node.operator is CONSTANT and port in node.attributes.get("shared", ())
        ):
            ports += (port,)
    return ports


def _is_source(node: Node) -> bool:
    return all(value.node.is_static for value in node.inputs)


def _check_one_each(row: Row) -> None:
    if any(token is NOTHING for token in row):
        counts = [int(token is not NOTHING) for token in row]
        raise OutputError(f"expected one token for each output inside a body, got {counts}")


def _without_last(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *tokens: function(*tokens[:-1])


def _by_keyword(function: Callable[..., Any], keywords: Sequence[str]) -> Callable[..., Any]:
    if not keywords:
        return function
    first = -len(keywords)
    return lambda *tokens: function(
        *tokens[:first], **dict(zip(keywords, tokens[first:], strict=True))
    )
