"""`load_decoder`: a language model's file as the function that `flow.generate` steps.

An exporter writes a decoder in up to two forms: one that takes no cache, and one that does. They
may be two files, or the branches of an If in a *merged* one. Every step here runs the second form,
from a cache that starts empty, so that it is one region with no branch. The first form is only
needed for the cross-attention caches, which follow from the encoder's output, once for each reply.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import attrs
import numpy as np

from dataflow import flow, ops
from dataflow.errors import GraphError, choices
from dataflow.flow.generation.building import limit_steps, once_per_reply
from dataflow.graph.names import user_line
from dataflow.graph.node import Value
from dataflow.graph.operator import as_value
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import TokenType, declare_count
from dataflow.onnx.load import OnnxOperator, open_model
from dataflow.onnx.ports import Interface, wire
from dataflow.onnx.state_detection import named_pairs
from dataflow.onnx.translation_cache import ModelSource
from dataflow.ops.indexing import cut
from dataflow.ops.shape import along, spread
from dataflow.ops.varying import arange, check_size

if TYPE_CHECKING:
    import onnx

_IDS = ("input_ids", "decoder_input_ids")
_POSITIONS = ("position_ids", "decoder_position_ids", "cache_position")
_MASKS = ("attention_mask", "decoder_attention_mask")
_BRANCH, _LOGITS = "use_cache_branch", "logits"
_ENCODED, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_WITH_PAST = "_with_past"
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")
_SHOWN_PORTS = 8


def load_decoder(
    path: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    weights: Literal["int8", "float16"] | None = None,
    context: int | None = None,
) -> Decoder:
    """Read a decoder as optimum exports it, merged or not, for `flow.generate`.

    `weights` is as in `load_onnx`. `context` is the most positions that it holds, which by default
    the `config.json` beside it says.
    """
    file = Path(path) if isinstance(path, str | os.PathLike) else None
    step = first = _Form.of(open_model(path, weights, "load_decoder"))
    if step.crossed and _BRANCH not in step.ports.inputs:
        other = file and file.with_name(file.name.replace(_WITH_PAST, ""))
        if other is None or other == file or not other.exists():
            raise GraphError(
                f"model {step.source.path!r} takes {step.crossed[0]!r} and cannot make it; load "
                "the merged file, or keep decoder_model.onnx beside decoder_with_past_model.onnx"
            )
        first = _Form.of(open_model(other, weights))
    if context is not None:
        context = declare_count("load_decoder: context=", context)
    elif file is not None:
        context = _stated_context(file)
    return Decoder(step, first, context)


@attrs.frozen(eq=False)
class _Form:
    """One file, and what each of its ports is for."""

    source: ModelSource
    ids: str
    state: Mapping[str, str]
    """The caches that grow, by the outputs that feed them."""
    crossed: list[str]
    """The inputs that take cross-attention caches."""

    @classmethod
    def of(cls, source: ModelSource) -> _Form:
        ports = source.interface
        caches = [name for name in ports.inputs if name.startswith("past")]
        crossed = [name for name in caches if ".encoder." in name]
        own = _types(ports.inputs, (name for name in caches if name not in crossed))
        state = named_pairs(_types(ports.outputs, ports.outputs), own)
        ids = next((name for name in _IDS if name in ports.inputs), None)
        if ids is None or _LOGITS not in ports.outputs:
            missing = f"input {_IDS[0]!r}" if ids is None else f"output {_LOGITS!r}"
            raise _unknown(source, f"it has no {missing}")
        if unpaired := [name for name in own if name not in state.values()]:
            raise _unknown(source, f"no output is named as the next value of {unpaired[0]!r}")
        return cls(source, ids, state, crossed)

    @property
    def ports(self) -> Interface:
        return self.source.interface

    @property
    def further(self) -> dict[str, TokenType]:
        known = {self.ids, _BRANCH, *_POSITIONS, *_MASKS, *self.state.values(), *self.crossed}
        names = (n for n in self.ports.inputs if n not in known and n not in self.ports.defaults)
        return _types(self.ports.inputs, names)

    @property
    def takes_one_id(self) -> bool:
        """Beside another form, the one with a cache may have been traced with no causal mask."""
        ports = self.ports
        if (ports.inputs[self.ids].type.shape or [None])[-1] == 1:
            return True
        titles = [title for name in self.state for title in ports.outputs[name].symbols.values()]
        is_one_of_two = _BRANCH in ports.inputs or self.crossed or _WITH_PAST in self.source.path
        return bool(is_one_of_two) and not any(re.search(r"\+ *[a-z]", each) for each in titles)

    def run(
        self,
        ids: Any,
        positions: Any,
        mask: Callable[[], Any],
        given: Mapping[str, Any],
        **bound: Any,
    ) -> dict[str, Value]:
        """All of the outputs that are no state."""
        makers: dict[str, Callable[[], Any]] = {self.ids: lambda: ids}
        makers |= dict.fromkeys(_POSITIONS, lambda: positions) | dict.fromkeys(_MASKS, mask)
        model, operands = OnnxOperator(self.source, wire(self.ports, **bound), {}), {}
        for name, port in model.inputs.items():
            if name in makers:
                row = as_value(makers[name]())
                row = row if row.dtype == port.dtype else row.astype(port.dtype)
                operands[name] = row if len(port.shape or ()) == 1 else row[None]
            else:
                operands[name] = given[name]
        results = model(**operands, name=None)
        made = results if isinstance(results, tuple) else (results,)
        return dict(zip(model.outputs, made, strict=True))


class Decoder:
    """A function `(ids, positions, **inputs) -> logits`. Each call has caches of its own."""

    def __init__(self, step: _Form, first: _Form, context: int | None) -> None:
        self._step, self._first, self._context = step, first, context

    @property
    def inputs(self) -> Mapping[str, TokenType]:
        """The further inputs that it takes, such as an encoder's output."""
        return self._first.further | self._step.further

    @property
    def context(self) -> int | None:
        """The most positions that it holds, if that is known."""
        return self._context

    def __call__(self, ids: Value, positions: Value, /, **inputs: Any) -> Value:
        """Add the model's nodes. For the next n ids and their positions, it gives n rows."""
        step, given = self._step, self._complete(inputs)
        if not all(isinstance(x, Value) and len(x.type.shape or ()) == 1 for x in (ids, positions)):
            raise GraphError(
                f"{self} ({user_line()}): expected 1-d values of ids and of positions, got "
                f"{ids!r:.60} and {positions!r:.60}; flow.generate gives a decoder both"
            )
        limit_steps(ids, context=self._context, piece=1 if step.takes_one_id else None)
        if step.takes_one_id:
            ids = check_size(ids, 0, 1, "a piece of ids", "as this file takes one at a time")
        positions = check_size(positions, 0, dims_of(ids)[0], "positions", "like the ids")
        ids = along(ids, positions)
        if step.crossed:
            given |= self._cross_caches(given)
        seen = _so_far(ids)
        earlier = dims_of(seen)[0] - dims_of(ids)[0]
        if not step.state:  # with no cache, each step reads everything again
            ids, positions = seen, arange(dims_of(seen)[0])
        constants = {_BRANCH: True} if _BRANCH in step.ports.inputs else {}
        made = step.run(
            ids,
            positions,
            lambda: spread(np.int64(1), dims_of(seen)),
            given,
            stated=step.state,
            constants=constants,
        )
        logits = made[_LOGITS][0]
        return logits if step.state else cut(logits, [slice(earlier, dims_of(seen)[0], 1)])

    def _complete(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        for name in inputs.keys() - self.inputs.keys():
            raise GraphError(
                f"{self} ({user_line()}) has no input {name!r}; {choices(name, self.inputs)}"
            )
        given = {name: as_value(each) for name, each in inputs.items()}
        if _ENCODER_MASK in self.inputs.keys() - given.keys() and _ENCODED in given:
            given |= once_per_reply(self._whole_mask, {"encoded": given[_ENCODED]})
        for name in self.inputs.keys() - given.keys():
            raise GraphError(
                f"{self} ({user_line()}): nothing feeds {name!r} ({self.inputs[name]}); "
                f"pass it to generate as {name}=, with one token for each reply"
            )
        return given

    def _whole_mask(self, encoded: Value) -> dict[str, Value]:
        one = np.ones((), self.inputs[_ENCODER_MASK].dtype)
        return {_ENCODER_MASK: along(spread(one, dims_of(encoded)[:2]), encoded)}

    def _cross_caches(self, given: Mapping[str, Any]) -> Mapping[str, Value]:
        first, any_id = self._first, np.zeros(1, np.int64)
        caches = _types(first.ports.inputs, [*first.state.values(), *first.crossed])
        constants = dict.fromkeys([*caches, *{_BRANCH} & first.ports.inputs.keys()], 0)
        wanted = _types(self._step.ports.inputs, self._step.crossed)
        pairs = named_pairs(_types(first.ports.outputs, first.ports.outputs), wanted)
        if unpaired := [name for name in wanted if name not in pairs.values()]:
            raise _unknown(first.source, f"no output is named as the value of {unpaired[0]!r}")

        def project(**inputs: Any) -> dict[str, Value]:
            made = first.run(any_id, any_id, lambda: any_id + 1, inputs, constants=constants)
            return {name: made[output] for output, name in pairs.items()}

        return once_per_reply(project, {name: given[name] for name in first.further})

    def __repr__(self) -> str:
        return f"<decoder {self._step.source.path!r}>"


def _so_far(ids: Value) -> Value:
    earlier = flow.memorize(np.zeros(0, ids.dtype), shape=(None,))
    earlier.feed(joined := ops.concatenate([earlier.previous, ids]))
    return joined


def _types(ports: Mapping[str, Any], names: Iterable[str]) -> dict[str, TokenType]:
    return {name: ports[name].type for name in names}


def _unknown(source: ModelSource, reason: str) -> GraphError:
    def listed(names: Iterable[str]) -> str:
        first, rest = [*names][:_SHOWN_PORTS], len([*names]) - _SHOWN_PORTS
        return f"{first} and {rest} more" if rest > 0 else str(first)

    return GraphError(
        f"model {source.path!r} is not a decoder that load_decoder can make out: {reason}. Its "
        f"inputs are {listed(source.interface.inputs)}, and its outputs are "
        f"{listed(source.interface.outputs)}. Wire it by hand: load it with df.load_onnx(path, "
        "state={output: input}), and give flow.generate a function (ids, positions) -> logits "
        "that calls it"
    )


def _stated_context(file: Path) -> int | None:
    """A model's repository keeps its files in `onnx/`, and the configuration above that."""
    folders = [file.parent, *([file.parent.parent] if file.parent.name == "onnx" else [])]
    for path in filter(Path.is_file, (folder / "config.json" for folder in folders)):
        try:
            config = dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise GraphError(
                f"{path} cannot be read ({error}); repair it, or give context="
            ) from None
        stated = (config.get(key) for key in _CONTEXT_KEYS)
        return next((n for n in stated if type(n) is int and n > 0), None)
    return None
