"""A `keyed` node's function gets a plan of its own, and the behavior that suits that plan."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from dataflow.compiler.plan import Plan, Unit
from dataflow.flow.keys.behavior import KeyedFunction
from dataflow.flow.keys.building import KeyedOperator, first_operand, waits
from dataflow.flow.keys.lanes import KeyedLanes, KeyedRegion
from dataflow.flow.keys.queueing import KeyedNetwork, KeyedQueues
from dataflow.graph.bodies import as_graph
from dataflow.graph.graph import Graph


def compile_keyed(unit: Unit, plan_of: Callable[[Graph], Plan]) -> Unit:
    """The unit itself, unless it is a `keyed` node."""
    node = unit.node
    if node is None or not isinstance(node.operator, KeyedOperator):
        return unit
    (body,) = node.bodies
    ports = {name: port for port, name in enumerate(body.inputs, first_operand(node.attributes))}
    static = {name: port for name, port in ports.items() if node.inputs[port].node.is_static}
    plan = plan_of(as_graph(body, parameters=static))
    counted = {name: ports[name] for name in plan.inputs}
    statics = plan.statics
    function = KeyedFunction(node, counted, static, statics.constants, statics.evaluate)
    if (region := _as_region(plan, function)) is not None:
        make = functools.partial(KeyedLanes, function, region)
        return attrs.evolve(unit, make=make, plan=plan)
    user_code = {u.name for u in plan.units if u.node and u.node.operator.runs_user_code}
    network = KeyedNetwork(plan, plan.wiring, plan.static_wiring, waits(body), user_code)
    return attrs.evolve(unit, make=functools.partial(KeyedQueues, function, network), plan=plan)


def _as_region(plan: Plan, function: KeyedFunction) -> KeyedRegion | None:
    """For a function that is one region with short calls. It may also pass operands through."""
    if len(plan.units) != 1 or (unit := plan.units[0]).lanes is None:
        return None
    ports = {plan.graph.inputs[name]: port for name, port in function.inputs.items()}
    places = {value: len(unit.outputs) + port for value, port in ports.items()}
    places |= {value: place for place, value in enumerate(unit.outputs)}
    return KeyedRegion(
        unit.lanes,
        inputs=[ports[value] for value in unit.inputs if not value.node.is_static],
        parameters=[value for value in unit.inputs if value.node.is_static],
        results=[places[value] for value in plan.graph.outputs.values()],
    )
