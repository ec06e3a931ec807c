"""ONNX's own node cases.

`python -m tests.onnx.conformance` runs them all on both back ends, and rewrites the list of
refusals and the page of operators.
"""

import collections
import functools
import re
import textwrap
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import dataflow as df
from dataflow import onnx_backend
from dataflow.graph.types import type_of
from dataflow.onnx.functions import has_function
from dataflow.onnx.translate import TRANSLATORS
from dataflow.onnx.translate.random import RANDOM_OPERATORS
from dataflow.program import plan_of
from tests.shared import ROOT

REFUSED = Path(__file__).with_name("refused.txt")
TABLE = ROOT / "docs" / "onnx-operators.md"
SUITE_VERSION = "1.24"
NOISY_DFTS = ("test_dft_inverse", "test_dft_inverse_opset19")

PAGE = """\
# ONNX operators

`python -m tests.onnx.conformance` generates this page. [ONNX models](onnx.md) describes import.

*Native* says whether an operator's conformance cases run as machine code, when shapes are fixed,
the data is float32, int32, int64 or bool, and all inputs but the first are weights. What is not
native runs on NumPy, between regions.

| Operator | Imported by | Native |
| --- | --- | --- |
{rows}

## Other operators

These, and those of other domains, become generic nodes, which need a
[kernel from you](onnx.md#unknown-operators).

{others}
"""
# The suite has no case that would show these.
NOTES = {
    "If": "if constants decide the condition",
    "Cast": "between those dtypes and float64",
    "CastLike": "between those dtypes and float64",
    "Einsum": "yes",
    "TopK": "along up to 128 elements",
    **dict.fromkeys(RANDOM_OPERATORS, "yes"),
    "Pack": "no",
    "Unpack": "no",
    **dict.fromkeys(("Constant", "ConstantOfShape", "Range", "MelWeightMatrix"), "folded"),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), "folded"),
    "Loop": "if constants decide the count",
    **{name: "resolved on import" for name in TRANSLATORS if re.search("^Seq|(To|From)Seq", name)},
    **{
        name: "yes, but for uint16"
        for name in TRANSLATORS
        if re.search("uantize|QLinear|Integer", name)
    },
}


def is_unattainable(name, backend):
    """Whether the case's expected values do not follow from its model.

    The expanded LogSoftmax rounds 1 + 1e-8 to 1, in ONNX's own evaluator too. The inverse DFT
    expects NumPy's rounding noise of 2e-7 where the true value, and the native one, is 0. Bernoulli
    expects the draws of NumPy's legacy generator.
    """
    return bool(
        re.fullmatch("test_logsoftmax_small_log_probability_.*_expanded.*", name)
        or name.startswith("test_bernoulli")
        or (backend == "native" and name in NOISY_DFTS)
    )


@functools.cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def arrays(data):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in data]


def check(case, run):
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(arrays(expected), run(arrays(inputs)), case.rtol, case.atol)


def refusal(case, backend):
    """The message that refuses the case, or None if it passes. Anything else raises."""
    try:
        check(case, onnx_backend.prepare(case.model, backend=backend).run)
    except df.GraphError as error:
        return str(error)
    return None


def listed_refusals():
    return {line.split()[0] for line in REFUSED.read_text().splitlines() if line[0] != "#"}


def with_weights(case):
    """As exporters write it: every input but the first has a value in the file."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for port, data in list(zip(model.graph.input, arrays(case.data_sets[0][0]), strict=True))[1:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), port.name))
    return model


def runs_natively(case):
    """Check the case with weights, and say whether it leaves no NumPy actor."""
    prepared = onnx_backend.prepare(with_weights(case), backend="native")
    inputs, expected = map(arrays, case.data_sets[0])
    Runner.assert_similar_outputs(expected, prepared.run(inputs[:1]), case.rtol, case.atol)
    first = zip(case.model.graph.input, inputs[:1], strict=False)
    plan = plan_of(
        prepared._program(tuple((port.name, type_of(np.asarray(x))) for port, x in first))
    )
    return all(unit.node is None for unit in plan.units)


def native_by_operator(passing):
    """Whether each single-node case is native, among those whose dtypes native code holds."""
    found = collections.defaultdict(list)
    for case in passing:
        (node, *others), (inputs, expected) = case.model.graph.node, case.data_sets[0]
        dtypes = {np.asarray(x).dtype.name for x in [*arrays(inputs)[:1], *arrays(expected)]}
        if (
            not others
            and dtypes <= {"bool", "int32", "int64", "float32"}
            and not is_unattainable(case.name, "native")
        ):
            found[node.op_type].append(runs_natively(case))
    return found


def operator_table(natives):
    """`natives` is from `native_by_operator`."""
    rows, others = [], []
    for name in sorted(
        {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    ):
        if name not in TRANSLATORS and not has_function(onnx.defs.get_schema(name)):
            others.append(name)
            continue
        seen = set(natives.get(name, ()))
        native = NOTES.get(name) or {(True,): "yes", (False,): "no"}.get(tuple(seen), "in part")
        assert seen or name in NOTES, name
        rows.append(
            f"| {name} | {'translator' if name in TRANSLATORS else 'function body'} | {native} |"
        )
    return PAGE.format(rows="\n".join(rows), others=textwrap.fill(", ".join(others) + ".", 120))


def reason(message):
    if "no kernel is registered" in message:
        return "no kernel for " + ", ".join(re.findall(r"^  '?([\w.]+)", message, re.MULTILINE))
    return re.sub(r"^model '.*?': | node '.*?'|port '.*?': |;.*", "", message)


def main():
    tried = {name: case for name, case in cases().items() if not is_unattainable(name, "numpy")}
    messages = {name: refusal(case, "numpy") for name, case in sorted(tried.items())}
    lines = [f"# The node cases of onnx {SUITE_VERSION} that are refused, and why."]
    lines += [f"{name}  {reason(message)}" for name, message in messages.items() if message]
    REFUSED.write_text("\n".join(lines) + "\n")
    for name, case in tried.items():
        assert is_unattainable(name, "native") or bool(refusal(case, "native")) == bool(
            messages[name]
        )
    passing = [tried[name] for name, message in messages.items() if message is None]
    TABLE.write_text(operator_table(native_by_operator(passing)))


if __name__ == "__main__":
    main()
