"""Why a node is in no region of the native back end."""

from __future__ import annotations

from dataflow.flow.control.operators import SCAN, WHILE_LOOP
from dataflow.flow.keys.building import KeyedOperator
from dataflow.flow.memory import INITIAL, MEMORIZE
from dataflow.graph.bodies import working_nodes
from dataflow.graph.generic import GenericRecord
from dataflow.graph.graph import Graph
from dataflow.graph.lowering import can_hold, can_lower, refusal_of
from dataflow.graph.node import Node
from dataflow.kernels.ir.sizes import Varies


def why_unfused(node: Node) -> str:
    record = node.operator
    if isinstance(record, KeyedOperator):
        return "it gives each key a state of its own"
    if node.bodies:
        return _control(node)
    if record is MEMORIZE:
        return _memorize(node)
    if isinstance(record, GenericRecord):
        if record.expansion is None:
            return f"no native kernel is registered for {record.declared.type_name!r}"
        return _ports(node) or _body(record.expansion)
    if record.kernel is None:
        return "it runs Python code" if record.runs_user_code else "it steers or regroups tokens"
    if record.name == "onnx_node":
        reason = node.attributes.get("reason", "its shape depends on the tokens")
        return f"it is translated at each firing, since {reason}"
    if record.name in ("size_from", "nonzero"):
        return "it finds a size in the data, which the next region needs before it runs"
    if record.lower is None:
        return f"{record.name} has no native form"
    given = ", ".join(value.type.brief for value in node.inputs)
    if _ports(node) is None and record.lowerable(node) and isinstance(refusal_of(node), Varies):
        return f"{record.name} has no native form for sizes that vary, as in {given}"
    return _ports(node) or f"{record.name} has no native form for {given} and its attributes"


def _ports(node: Node) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if not can_hold(type_ := value.type):
            if type_.is_array and type_.shape is not None:
                return f"{value.path!r} is {type_.dtype}, which native code cannot hold"
            return f"{value.path!r} is {type_.brief}, not an array of known rank"
        if value.node.is_static and not type_.is_fixed:
            return f"the sizes of {value.path!r} follow from parameters or constants"
    return None


def _control(node: Node) -> str:
    if node.operator.name == WHILE_LOOP.name:
        return "its number of iterations depends on the data"
    if node.operator.name != SCAN.name and node.inputs[0].known is None:
        return "which branch runs depends on the data"
    return _ports(node) or _body(*node.bodies)


def _body(*bodies: Graph) -> str:
    for node in (node for body in bodies for node in working_nodes(body)):
        if not can_lower(node):
            return f"it holds {node.path!r}: {why_unfused(node)}"
    return "the shapes of its results are not fixed"


def _memorize(node: Node) -> str:
    if node.owner.is_body:
        return "a Memorize in a body keeps its state outside the regions"
    if node.attributes["steps"] is not None:
        return "it ends by itself, after steps="
    if not node.inputs[INITIAL].node.is_static:
        return "its initial value comes from a stream"
    if node.attributes["delay"] > 1 and not node.attributes["type"].is_fixed:
        return "it has a delay, and its sizes vary"
    return _ports(node) or "its loop is not all inside one region that an input drives"
