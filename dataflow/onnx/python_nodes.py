"""Python nodes in a saved graph. The file names them, and whoever loads it supplies their code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.flow.definition import PythonOperator
from dataflow.graph import attribute_json
from dataflow.graph.node import Node, Value


@attrs.define
class Descriptions:
    """Two operators may share a name, as lambdas do. Each gets a number, to tell them apart."""

    _variants: dict[int, int] = attrs.Factory(dict)

    def describe(self, node: Node) -> dict[str, Any]:
        assert isinstance(node.operator, PythonOperator)
        definition = node.operator.definition
        try:
            settings, identity = attribute_json.to_text(definition.settings), id(definition.code)
        except GraphError:
            settings, identity = None, id(definition)
        return {
            "name": node.operator.name,
            "variant": self._variants.setdefault(identity, len(self._variants)),
            "settings": settings,
            "attributes": dict(node.attributes),
            "types": tuple(value.type for value in node.outputs),
        }


@attrs.frozen
class Supplied:
    """The caller's operator for each Python node, by path."""

    _records: Mapping[str, PythonOperator]

    @classmethod
    def checked(cls, operators: Any, nodes: Iterable[tuple[str, Mapping[str, Any]]]) -> Supplied:
        given, described = _by_name(operators), dict(nodes)
        keys = {path: path if path in given else each["name"] for path, each in described.items()}
        if missing := sorted(set(keys.values()) - set(given)):
            raise GraphError(
                f"it has Python nodes of {missing}, whose code is not in the file; supply them, "
                f"as in df.load(path, operators=[{', '.join(missing)}])"
            )
        users: dict[str, dict[object, str]] = {}
        for path, each in described.items():
            is_configured = hasattr(given[keys[path]], "operator")
            variant = each["variant"], each["settings"] if is_configured else None
            users.setdefault(keys[path], {}).setdefault(variant, path)
        for key, variants in users.items():
            if len(variants) > 1:
                raise GraphError(
                    f"the nodes {list(variants.values())} are all of {key!r}, but differed in "
                    "code or settings; supply each under its path, as in operators={path: ...}"
                )
        return cls({path: _record(path, given[keys[path]], described[path]) for path in keys})

    def add(self, path: str, stated: Mapping[str, Any], inputs: Sequence[Value], name: str) -> Node:
        record = self._records[path]
        keywords = stated["attributes"].get("keywords", ())
        try:
            record.definition.ports.bind(*inputs[len(keywords) :], **dict.fromkeys(keywords))
        except TypeError as error:
            raise GraphError(
                f"node {path!r} has {len(inputs)} input(s), which {record.name} cannot take "
                f"({error}); supply the operator that it was saved with"
            ) from None
        node = record.apply(inputs, stated["attributes"], name)
        if (types := tuple(value.type for value in node.outputs)) != stated["types"]:
            raise GraphError(
                f"node {path!r} was saved with the outputs {list(map(str, stated['types']))}, but "
                f"{record.name} declares {list(map(str, types))}; declare the same"
            )
        return node


def _by_name(operators: Any) -> Mapping[str, Any]:
    if isinstance(operators, Mapping):
        return operators
    if not isinstance(operators, Iterable) or isinstance(operators, str):
        raise GraphError(f"operators= takes a list or a dict, got {operators!r}")
    return {getattr(each, "__name__", "").strip("<>"): each for each in operators}


def _record(path: str, operator: Any, stated: Mapping[str, Any]) -> PythonOperator:
    is_class = isinstance(getattr(operator, "__wrapped__", None), type)
    if is_class and not hasattr(operator, "operator"):
        if stated["settings"] is None:
            raise GraphError(
                f"the settings of node {path!r} were not plain data, so they were not saved; "
                f"supply the class with them, as in {stated['name']}(...)"
            )
        args, kwargs = attribute_json.from_text(stated["settings"])
        operator = operator(*args, **kwargs)
    if not isinstance(record := getattr(operator, "operator", None), PythonOperator):
        raise GraphError(
            f"expected what df.operator returns for node {path!r}, got {operator!r}; decorate it"
        )
    return record
