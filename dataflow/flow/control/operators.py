"""The records of the four operators that own bodies.

| Operator | Inputs, before the captures | Bodies | Other attributes |
| --- | --- | --- | --- |
| cond | predicate, operands | true, false | types |
| case | index, operands | one for each index | types |
| while_loop | carried | condition, body | carried, max_iterations |
| scan | carried, sequences | body | carried, scanned, length, reverse |

A node whose bodies are array maths alone is array maths too: it has a kernel, so it folds and
fuses like any other. The compiler makes an actor of every node that is left, or several if it
`needs_actors`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.flow.control.dims import branch_dims, scan_dims
from dataflow.flow.control.runs import CaseRun, CondRun, Run, ScanRun, WhileRun, finish
from dataflow.flow.definition import PythonOperator, is_recorded
from dataflow.flow.memory import MEMORIZE
from dataflow.flow.regroup import stacked_type
from dataflow.flow.steering import may_be_single
from dataflow.graph.bodies import working_nodes
from dataflow.graph.evaluator import BodyEvaluator
from dataflow.graph.graph import INPUT, Graph
from dataflow.graph.lowering import can_lower_body, lower_body
from dataflow.graph.node import Node, Value, nested_nodes
from dataflow.graph.operator import CONSTANT, Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.builder import Builder, Tensor

Types = tuple[TokenType, ...]
Bodies = tuple[Graph, ...]


@attrs.frozen(eq=False)
class BodyOperator(Operator):
    """Each node gets a variant of the record, which says what its own bodies amount to."""

    has_bodies: bool = attrs.field(default=True, kw_only=True)

    def apply(
        self, operands: Sequence[Any], attributes: Mapping[str, Any], name: str | None = None
    ) -> Node:
        if any(body.contents.members.holder is not None for body in attributes["bodies"]):
            attributes = self.copy_attributes(attributes)
        node = Operator.apply(self.variant(attributes), operands, attributes, name)
        node.hold_bodies()
        return node

    def copy_attributes(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        bodies = tuple(body.copy() for body in attributes["bodies"])
        return MappingProxyType({**attributes, "bodies": bodies})

    def _as_inputs(self, operands: Sequence[Any]) -> tuple[Value, ...]:
        return tuple(map(as_value, operands))


@attrs.frozen(eq=False)
class ControlOperator(BodyOperator):
    run: type[Run] = attrs.field(kw_only=True)

    def variant(self, attributes: Mapping[str, Any]) -> ControlOperator:
        bodies: Bodies = attributes["bodies"]
        nodes = [node for body in bodies for node in working_nodes(body)]
        records = [node.operator for node in nodes]
        ports = [v for body in bodies for v in (*body.inputs.values(), *body.outputs.values())]
        is_maths = all(value.type.is_array for value in ports) and all(
            record.kernel is not None and not record.runs_user_code for record in records
        )
        return attrs.evolve(
            self,
            outputs=tuple(f"result{n}" for n in range(len(bodies[-1].outputs))),
            kernel=functools.partial(_evaluate, self.run) if is_maths else None,
            runs_user_code=any(record.runs_user_code for record in records),
            pure=not any(map(is_recorded, nodes)),
            binds_late=any(record.binds_late for record in records),
        )

    def _infer(self, node: Node) -> Types:
        for body in node.bodies:
            for member in body.nodes:
                _check_member(member)
        types = self.infer(*(value.type for value in node.inputs), **node.attributes)
        assert isinstance(types, tuple)
        return types


def varying_inputs(node: Node) -> int:
    """How many of the first inputs of a node's bodies change from one iteration to the next."""
    count: int = node.attributes.get("carried", 0) + node.attributes.get("scanned", 0)
    return count


def needs_actors(node: Node) -> bool:
    """Whether a body holds a node that waits, or a class, which is opened and closed."""
    records = (each.operator for each in nested_nodes([node]))
    return isinstance(node.operator, ControlOperator) and any(
        isinstance(record, PythonOperator)
        and (record.definition.waits or record.definition.is_class)
        for record in records
    )


def _check_member(node: Node) -> None:
    record = node.operator
    if isinstance(record, PythonOperator):
        if record.definition.is_generator or record.definition.streaming:
            raise _misplaced(node, "is a generator or streams, and may give any number")
        if "flush" in record.definition.functions:
            raise _misplaced(node, "has a flush, which may give more at the end")
    elif record is MEMORIZE:
        if record.rates(node).finite:
            raise _misplaced(node, "ends after its steps=")
    elif not (record.kernel or isinstance(record, ControlOperator) or record in (INPUT, CONSTANT)):
        raise _misplaced(node, "steers or regroups tokens")


def _misplaced(node: Node, fault: str) -> GraphError:
    return GraphError(f"a body takes one token and gives one, but {node} {fault}; move it outside")


def _evaluate(run: type[Run], *tokens: Any, **attributes: Any) -> Any:
    results = finish(run(attributes, list(map(BodyEvaluator, attributes["bodies"]))).fire(tokens))
    return results[0] if len(results) == 1 else results


def result_types(body: Graph) -> Types:
    return tuple(value.type for value in body.outputs.values())


def _input_types(body: Graph) -> Types:
    return tuple(value.type for value in body.inputs.values())


def check_body_inputs(bodies: Bodies, given: Sequence[TokenType]) -> None:
    for body in bodies:
        if len(given) != len(body.inputs):
            raise GraphError(f"its bodies take {len(body.inputs)} inputs, got {len(given)}")
        for place, (taken, type_) in enumerate(zip(_input_types(body), given, strict=True)):
            if not taken.admits(type_):
                raise GraphError(
                    f"input {place} of its bodies is {taken}, got {type_}; "
                    "build the node again for the new type"
                )


def _check_selector(type_: TokenType, kinds: str, what: str, remedy: str) -> None:
    if not may_be_single(type_, kinds):
        raise GraphError(f"expected {what}, got {type_}; {remedy}")


def _check_condition(type_: TokenType) -> None:
    _check_selector(type_, "b", "one bool as the condition", "use a comparison, ops.any or ops.all")


def _infer_cond(predicate: TokenType, *given: TokenType, bodies: Bodies, types: Types) -> Types:
    _check_condition(predicate)
    return _infer_branches(given, bodies, types)


def _infer_case(index: TokenType, *given: TokenType, bodies: Bodies, types: Types) -> Types:
    _check_selector(index, "iu", "one integer as the index", "convert it with .astype('int64')")
    return _infer_branches(given, bodies, types)


def _infer_branches(given: Types, bodies: Bodies, types: Types) -> Types:
    check_body_inputs(bodies, given)
    for body in bodies:
        for place, (expected, actual) in enumerate(zip(types, result_types(body), strict=True)):
            if not expected.overlaps(actual):
                raise GraphError(
                    f"its branches disagree on result {place}: expected {expected}, but branch "
                    f"{body.name!r} gives {actual}; {_remedy(expected, actual)}"
                )
    return tuple(types)


def _remedy(expected: TokenType, actual: TokenType) -> str:
    if expected.dtype != actual.dtype:
        return "give both one dtype, with .astype or a number such as np.float32(0)"
    return "give both one shape, or pass varying_shapes=True"


def _carried_types(body: Graph, count: int) -> Types:
    types = _input_types(body)[:count]
    for place, (held, value) in enumerate(zip(types, body.outputs.values(), strict=False)):
        if not held.overlaps(value.type):
            raise GraphError(
                f"its body changes the type of carried value {place} from {held} to {value.type}, "
                f"at {value.node}; {_remedy(held, value.type)}"
            )
    return types


def _infer_while(*given: TokenType, bodies: Bodies, carried: int, max_iterations: int) -> Types:
    check_body_inputs(bodies, given)
    _check_condition(result_types(bodies[0])[0])
    return _carried_types(bodies[1], carried)


def row_type(sequence: TokenType) -> TokenType:
    if not sequence.shape:
        raise GraphError(f"expected xs with an axis to scan along, got {sequence}; give it a shape")
    return TokenType(sequence.shape[1:], sequence.dtype)


def _infer_scan(
    *given: TokenType, bodies: Bodies, carried: int, scanned: int, length: int | None, reverse: bool
) -> Types:
    sequences = given[carried : carried + scanned]
    rows = map(row_type, sequences)
    check_body_inputs(bodies, [*given[:carried], *rows, *given[carried + scanned :]])
    lengths = {n for n in (length, *(each.dims[0] for each in sequences)) if n is not None}
    if len(lengths) > 1:
        raise GraphError(f"expected one length along axis 0, got {sorted(lengths)}; cut xs to one")
    steps = lengths.pop() if lengths else None
    ys = [stacked_type(y, steps) for y in result_types(bodies[0])[carried:]]
    return (*_carried_types(bodies[0], carried), *ys)


def _chosen(run: type[CaseRun], selector: Any, bodies: Bodies) -> Graph:
    return bodies[run.choose(selector, len(bodies))]


def _branch_lowers(run: type[CaseRun], node: Node) -> bool:
    """A branch on a constant is resolved: only the chosen body is left."""
    selector = node.inputs[0].known
    if selector is None or node.operator.kernel is None:
        return False
    try:
        return can_lower_body(_chosen(run, selector, node.bodies), node.attributes["types"])
    except IndexError:
        return False


def _lower_branch(
    run: type[CaseRun], builder: Builder, selector: Tensor, *given: Tensor, bodies: Bodies, **_: Any
) -> list[Tensor]:
    return lower_body(builder, _chosen(run, selector.known, bodies), given)


def _scan_lowers(node: Node) -> bool:
    (body,), carried = node.bodies, node.attributes["carried"]
    expected = _input_types(body)[:carried] + result_types(body)[carried:]
    return node.operator.kernel is not None and can_lower_body(body, expected)


def _lower_scan(
    builder: Builder,
    *given: Tensor,
    bodies: Bodies,
    carried: int,
    scanned: int,
    length: int | None,
    reverse: bool,
) -> list[Tensor]:
    initial, sequences = list(given[:carried]), list(given[carried : carried + scanned])

    def step(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = lower_body(builder, bodies[0], [*state, *rows, *given[carried + scanned :]])
        return results[:carried], results[carried:]

    count = sequences[0].shape[0] if length is None else length
    if count == 1:
        finals, ys = step(initial, [sequence[0] for sequence in sequences])
        return [*finals, *(y[None] for y in ys)]
    finals, ys = builder.scan(step, initial, sequences, count=count, reverse=reverse)
    return [*finals, *ys]


def _branch_operator(name: str, selector: str, infer: Any, run: type[CaseRun]) -> Operator:
    return ControlOperator(
        name,
        (selector, "*operand"),
        infer,
        dims=branch_dims,
        lower=functools.partial(_lower_branch, run),
        lowerable=functools.partial(_branch_lowers, run),
        run=run,
    )


COND = register(_branch_operator("cond", "predicate", _infer_cond, CondRun))
CASE = register(_branch_operator("case", "index", _infer_case, CaseRun))
WHILE_LOOP = register(ControlOperator("while_loop", ("*operand",), _infer_while, run=WhileRun))
SCAN = register(
    ControlOperator(
        "scan",
        ("*operand",),
        _infer_scan,
        dims=scan_dims,
        lower=_lower_scan,
        lowerable=_scan_lowers,
        run=ScanRun,
    )
)
