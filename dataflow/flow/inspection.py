"""What can be told of a user's function or class without calling it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from dataflow.graph.signatures import signature_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def is_async(function: Callable[..., Any] | None) -> bool:
    tests = inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(test(each) for test in tests for each in _layers(function))


def is_generator(function: Callable[..., Any] | None) -> bool:
    tests = inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(test(each) for test in tests for each in _layers(function))


def has_call_method(cls: Any) -> bool:
    """Every class has its type's `__call__`, which makes instances and is not meant here."""
    return any("__call__" in vars(base) for base in cls.__mro__)


def has_context(function: Callable[..., Any]) -> bool:
    return "context" in _signature(function).parameters


def context_is_in_the_way(function: Callable[..., Any]) -> bool:
    """Whether it cannot be given by keyword while the other parameters are given by position."""
    parameters = _signature(function).parameters
    if "context" not in parameters or parameters["context"].kind not in _POSITIONAL:
        return False
    *_, last = (p for p in parameters.values() if p.kind <= p.VAR_POSITIONAL)
    return last.name != "context" or last.kind is last.POSITIONAL_ONLY


def takes(function: Callable[..., Any], arguments: int) -> bool:
    try:
        _signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True


def without_context(function: Callable[..., Any]) -> inspect.Signature:
    signature = _signature(function)
    return signature.replace(
        parameters=[p for name, p in signature.parameters.items() if name != "context"]
    )


def ports_of(code: Any) -> inspect.Signature:
    """The parameters that get tokens: a function's, or those of a class's instances."""
    if not inspect.isclass(code):
        return without_context(code)
    signature = without_context(code.__call__)
    parameters = list(signature.parameters.values())
    is_bound = isinstance(inspect.getattr_static(code, "__call__"), staticmethod | classmethod)
    has_self = parameters and parameters[0].kind in _POSITIONAL and not is_bound
    return signature.replace(parameters=parameters[1:]) if has_self else signature


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return signature_of(function)
    except ValueError:  # a builtin that does not describe itself
        return signature_of(lambda *inputs: None)


def _layers(function: Any) -> list[Any]:
    """A callable, what it decorates, and the method that runs if it is an object."""
    return [function, inspect.unwrap(function), type(function).__call__]
