"""The graph's IR: values, the nodes that make them, their operators' records and their owners.

These refer to each other, and to nothing above. `operator.py` adds nodes, and `graph.py` has ports.

`flow.memorize(zeros)` names no graph, so a node with no input from a graph starts in a draft. When
a node joins values of two owners, the drafts among them dissolve into the other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, Self, TypeAlias

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.array_methods import ArrayMethods
from dataflow.graph.conversion import MASK_REMEDY
from dataflow.graph.names import Label, Namespace
from dataflow.graph.types import Array, Dims, TokenType, has_masked
from dataflow.kernels.subnormals import keeps_subnormals

AnyGraph: TypeAlias = Any
"""A `Graph`. The IR only holds one for the layers above, and so does not import it."""


@attrs.define(eq=False)
class Symbolic:
    """What has been worked out of one value."""

    dims: Dims
    elements: Array | None = None
    """Of a small value that is computed from shapes, as the importer finds them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # another process numbers its symbols anew


@attrs.define(eq=False, repr=False)
class Value(ArrayMethods):
    """The tokens that one output port of a node will carry, with their `shape` and `dtype`."""

    node: Node
    """The node that makes it."""
    index: int
    type: TokenType
    known: Array | None = None
    """The array that every token equals, if it is known already. It says nothing of their count."""
    widen: Callable[[Value], Value] | None = None  # only a weak float has it: see weak.py
    symbolic: Symbolic | None = attrs.field(default=None, init=False)  # see symbols.py

    @property
    def path(self) -> str:
        """The node's path, with the port's name if the node has several."""
        ports = self.node.operator.outputs
        return self.node.path if len(ports) == 1 else f"{self.node.path}.{ports[self.index]}"

    @property
    def is_delayed(self) -> bool:
        """Whether this is a Memorize's `previous`, the one kind of edge that may close a cycle."""
        return self.index == self.node.operator.delayed_output

    def __repr__(self) -> str:
        return f"<Value {self.path}: {self.type}>"


@attrs.frozen
class Rates:
    """Tokens per firing on each port. None depends on the data."""

    consume: tuple[int | None, ...]
    produce: tuple[int | Fraction | None, ...]
    initial: Mapping[int, int] = {}
    """The tokens that some output ports start with."""
    sampled: tuple[int, ...] = ()
    """Input ports that set neither the pace nor the end, and whose spare tokens are ignored."""
    finite: bool = False
    """Whether it can end by itself, though its inputs go on."""
    merging: bool = False
    """Whether it goes on until all its inputs have ended, and not just one."""
    returns: Sequence[int] = ()
    """Input ports that bring back the work of an inlined body, one token for each run of it."""


@attrs.frozen(eq=False)
class OperatorRecord:
    """Everything about one kind of node. Each rule takes the node's attributes by keyword.

    An array operator has a `kernel`: it takes one token from each input and gives one to each
    output, and keeps no state. Any other operator has a `behavior`.
    """

    name: str
    """As in `add` or `memorize`. Saved graphs know it by this."""
    inputs: tuple[str, ...]
    """Port names. A last name that starts with `*` stands for any number of ports."""
    infer: Callable[..., TokenType | tuple[TokenType, ...]]
    """From input types to output types; it raises `GraphError` for types that do not fit. An
    array operator's rule sees only arrays of known rank: with any other input, the outputs are
    untyped."""
    outputs: tuple[str, ...] = ("output",)
    kernel: Callable[..., Any] | None = None
    """From input arrays to an output array, or a tuple of them."""
    dims: Callable[[Node], Sequence[Any]] | None = None
    """From a node to its outputs' sizes, if `infer` cannot pass them on: see `symbols.py`."""
    know: Callable[..., Array | None] | None = None
    """From input types to the single output's array, for operators such as `shape`."""
    lower: Callable[..., Any] | None = None
    """From a builder of native instructions and its tensors to the output tensors."""
    lowerable: Callable[[Node], bool] = lambda node: True
    """Whether `lower` handles this node, given that all its types are fixed."""
    behavior: Callable[..., Any] | None = None
    """From a node and a stream's environment to the node's behavior in that stream."""
    rates: Callable[[Node], Rates] = lambda node: Rates(
        (1,) * len(node.inputs), (1,) * len(node.outputs)
    )
    gradient: Any = None
    """How a gradient passes back through a firing; `gradient.py` describes the forms."""
    runs_user_code: bool = False
    """If so, a node is kept even when nothing reads its outputs."""
    pure: bool = True
    """Whether its outputs are a function of its inputs, and it has no other effect."""
    delayed_output: int | None = None
    widens_integers: bool = False
    """Whether a Python number may exceed the dtype beside it, as in `int16_samples / 32768`."""
    has_bodies: bool = False
    """Whether its nodes own subgraphs, as a tuple under the attribute "bodies"."""
    binds_late: bool = False
    """Whether `compile` has to find a kernel before it can be evaluated."""

    def __call__(self, *operands: Any, name: str | None = None, **attributes: Any) -> Value:
        """Add a node of an operator that has one output."""
        (value,) = self.apply(operands, attributes, name).outputs
        return value

    def apply(
        self, operands: Sequence[Any], attributes: Mapping[str, Any], name: str | None = None
    ) -> Node:
        raise NotImplementedError

    def derive(self, node: Node) -> None:
        raise NotImplementedError

    def variant(self, attributes: Mapping[str, Any]) -> Self:
        """The record that a node with these attributes holds."""
        return self

    def copy_attributes(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        """The attributes for a node's copy. Those that cannot change are shared."""
        return attributes

    @keeps_subnormals
    @np.errstate(all="ignore")
    def evaluate(self, tokens: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Array, ...]:
        """Run the kernel. Results are contiguous, so later rounding never depends on strides."""
        assert self.kernel is not None
        for token in tokens:
            if type(token) is not np.ndarray and has_masked(token):
                raise ValueError(f"expected numbers, got masked elements; {MASK_REMEDY}")
        results = self.kernel(*tokens, **attributes)
        if len(self.outputs) == 1:
            return (sealed(results),)
        return tuple(map(sealed, results))

    @property
    def has_plain_rule(self) -> bool:
        """Whether `infer` is an array operator's own, which works on sizes as expressions too."""
        return self.is_plain_maths and not self.runs_user_code

    @property
    def is_plain_maths(self) -> bool:
        return self.kernel is not None and not (self.has_bodies or self.binds_late)


def sealed(result: Any) -> Array:
    array = np.asarray(result, order="C")
    array.setflags(False)  # type: ignore[call-arg]  # twice as quick as `write=`
    return array


@attrs.define(eq=False, repr=False)
class Node:
    """One use of an operator."""

    operator: OperatorRecord
    """The kind of node that it is."""
    inputs: tuple[Value, ...]
    """The values that it reads, in port order."""
    attributes: Mapping[str, Any]
    """Its settings that are not values, such as an axis."""
    label: Label
    owner: NodeSet
    outputs: tuple[Value, ...] = ()
    """The values that it makes, in port order."""
    is_static: bool = False
    """A constant, a parameter, or array maths on these alone: always available, never counted."""
    sample_rate: float | None = None
    """The rate that the audio in its outputs must have, as `sample_rates.expect_rate` states it."""

    @property
    def path(self) -> str:
        """Its name, after those of the meta-operators, bodies and nodes that it is inside."""
        holder = self.owner.holder
        if holder is None:
            return self.label.path
        return f"{holder.path}/{self.owner.graph_name}/{self.label.path}"

    @property
    def input_ports(self) -> tuple[str, ...]:
        """The name of the port that each of `inputs` enters by."""
        names = self.operator.inputs
        if not (names and names[-1].startswith("*")):
            return names[: len(self.inputs)]
        spread = range(len(self.inputs) - len(names) + 1)
        return (*names[:-1], *(f"{names[-1][1:]}{n}" for n in spread))[: len(self.inputs)]

    @property
    def bodies(self) -> tuple[AnyGraph, ...]:
        """The subgraphs of a branch or a loop."""
        return self.attributes["bodies"] if self.operator.has_bodies else ()

    def rewire(self, inputs: Iterable[Value]) -> None:
        """Change `inputs` once the node has an owner, whose index and journal must follow."""
        self.owner.note_inputs(self, changed := tuple(inputs))
        self.inputs = changed

    def hold_bodies(self) -> None:
        for body in self.bodies:
            body.contents.members.holder, body.contents.members.is_body = self, True

    def __str__(self) -> str:
        return f"node {self.path!r} ({self.label.origin})"

    def __repr__(self) -> str:
        return f"<Node {self.path}: {self.operator.name}>"


@attrs.define(eq=False, repr=False)
class NodeSet:
    """The nodes of a graph, or of a draft if it has no `graph_name`, in the order they joined."""

    graph_name: str | None = None
    nodes: dict[Node, int] = attrs.Factory(dict)
    """Each with a number that grows in the order of joining."""
    graph: AnyGraph | None = attrs.field(default=None, kw_only=True)
    is_body: bool = False
    holder: Node | None = None
    """The branch or loop whose body this is, once the body is complete."""
    is_removed: bool = False
    """Whether this is where an edit put a node that it removed."""
    journal: list[Callable[[], object]] | None = None
    """During an edit, what undoes each change so far."""
    names: Namespace = attrs.Factory(Namespace)
    _named: dict[Label, int] = attrs.Factory(dict)
    """How many nodes there are under each name at the top level."""
    _joined: int = 0
    _readers: dict[Value, set[Node]] | None = None
    """Made by the first query, and then kept up to date."""

    def add(self, node: Node) -> None:
        name, former = node.label.outermost.name if self.journal is not None else "", node.owner
        self._enter(node, self._joined)
        self._joined += 1
        if self.journal is not None:
            self.journal.append(functools.partial(self._take_back, node, former, name))

    def discard(self, node: Node) -> None:
        if self.journal is not None:
            self.journal.append(functools.partial(self._enter, node, self.nodes[node]))
        self._index(node, node.inputs, ())
        self.release_name(node)
        del self.nodes[node]
        node.owner = NodeSet(is_removed=True)

    def reorder(self, nodes: Iterable[Node]) -> None:
        """Take it that all its nodes joined in this order."""
        self.nodes = {node: place for place, node in enumerate(nodes)}

    def remove_scope(self, label: Label) -> None:
        """Forget what a meta-operator's call added."""
        for node in [node for node in self.nodes if label in node.label.lineage]:
            self.discard(node)

    def readers(self, value: Value) -> list[Node]:
        """The nodes that have `value` as an input, in the order they joined."""
        if self._readers is None:
            self._readers = {}
            for node in self.nodes:
                self._index(node, (), node.inputs)
        return sorted(self._readers.get(value, ()), key=self.nodes.__getitem__)

    def note_inputs(self, node: Node, inputs: tuple[Value, ...]) -> None:
        if self.journal is not None:
            self.journal.append(functools.partial(node.rewire, node.inputs))
        if self._readers is not None:
            self._index(node, node.inputs, inputs)

    def take_name(self, node: Node) -> None:
        if self.graph_name is not None:
            outermost = node.label.outermost
            if outermost not in self._named:
                self.names.admit(outermost)
            self._named[outermost] = self._named.get(outermost, 0) + 1

    def release_name(self, node: Node) -> None:
        if (outermost := node.label.outermost) in self._named:
            self._named[outermost] -= 1
            if not self._named[outermost]:
                del self._named[outermost]
                self.names.taken.remove(outermost.name)

    def _enter(self, node: Node, place: int) -> None:
        self.take_name(node)
        node.owner = self
        self.nodes[node] = place
        self._index(node, (), node.inputs)

    def _take_back(self, node: Node, former: NodeSet, name: str) -> None:
        self.discard(node)
        if node.label.outermost not in self._named:
            node.label.outermost.name = name
        if node in former.nodes:  # it came from a draft, which its maker may use again
            node.owner = former

    def _index(self, node: Node, old: Iterable[Value], new: Iterable[Value]) -> None:
        if self._readers is not None:
            for value in set(old):
                self._readers[value].discard(node)
                if not self._readers[value]:
                    del self._readers[value]
            for value in new:
                self._readers.setdefault(value, set()).add(node)


def nested_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those in their bodies at any depth."""
    levels = [nodes]
    for level in levels:
        for node in level:
            yield node
            levels += (body.nodes for body in node.bodies)


def unite(owners: Iterable[NodeSet], where: object) -> NodeSet:
    """The one owner of nodes that are about to be connected."""
    distinct = list(dict.fromkeys(owners))
    if len(distinct) <= 1:
        return distinct[0] if distinct else NodeSet()
    if any(owner.is_removed for owner in distinct):
        raise GraphError(f"{where}: an edit has removed one of its nodes; use a current value")
    if any(owner.is_body for owner in distinct):
        raise GraphError(
            f"{where}: it would connect the inside of a branch or loop body with the outside; "
            "return the value from the body, and feed a Memorize where it was made"
        )
    graphs = [owner for owner in distinct if owner.graph_name is not None]
    if len(graphs) > 1:
        raise GraphError(
            f"{where}: expected values of one graph, got values of {graphs[0].graph_name!r} and of "
            f"another graph, {graphs[1].graph_name!r}; build the shared part in each graph, "
            "for instance with a meta-operator"
        )
    survivor = graphs[0] if graphs else max(distinct, key=lambda owner: len(owner.nodes))
    for draft in distinct:
        if draft is not survivor:
            for node in draft.nodes:
                survivor.add(node)
    return survivor
