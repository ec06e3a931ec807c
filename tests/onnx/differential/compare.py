"""Every operator against onnxruntime, on random attributes, opsets, dtypes, shapes and values.

`python -m tests.onnx.differential.compare SEEDS [OPERATOR ...]` prints each disagreement.
"""

import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import dataflow as df
from dataflow import onnx_backend
from tests.onnx.differential.cases import CASES
from tests.onnx.differential.departures import departure
from tests.onnx.differential.drawing import Draw
from tests.onnx.models import graph_of, session

_TOLERANCES = {2: 2e-2, 4: 2e-4, 8: 2e-4}
"""By a float's bytes. onnxruntime works out some float64 results in float32."""
_ROUNDED = ("QLinear", "DynamicQuantize", "QuantizeLinear", "Resize", "Upsample")
"""A float on the way to an integer may land on either side of a half."""
_REFUSALS = r"Sequence\w* node .* must be known|a dilated window that overhangs"


def results(model, feeds, backend):
    """With the ports as the model declares them, so that an open size does vary."""
    if not feeds or "Sequence" in model.graph.name:
        return onnx_backend.run_model(model, feeds, backend=backend)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        program = df.compile(graph_of(df.load_onnx(path)), backend)
    made = program.run_static({name: [x] for name, x in feeds.items()})
    for name, (token,) in made.items():
        assert program.outputs[name].admits_shape(token.shape)
    return [made[port.name][0] for port in model.graph.output]


def assert_close(operator, got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind == "f":
        tolerance = _TOLERANCES[wanted.itemsize]
        np.testing.assert_allclose(got, wanted, tolerance, tolerance)
    elif operator.startswith(_ROUNDED):
        np.testing.assert_allclose(got.astype(int), wanted.astype(int), atol=1)
    else:
        np.testing.assert_array_equal(got, wanted)


def compare(operator, seed, backends=("numpy", "native"), varying=False):
    """Raise if a back end disagrees. Otherwise say what became of the case.

    With `varying`, most of the sizes are left open, and more of them are 0.
    """
    draw = Draw(operator, seed, empties=0.4 if varying else 0.15)
    with np.errstate(all="ignore"):
        call = CASES[operator](draw)
    if departure(draw, call):
        return "onnxruntime departs from ONNX"
    model, feeds = draw.model(call, varying)
    try:
        expected = session(model.SerializeToString()).run(None, feeds)
    except Exception:  # its errors have no base of their own
        return "onnxruntime refuses"
    for backend in backends:
        try:
            for got, wanted in zip(results(model, feeds, backend), expected, strict=True):
                assert_close(operator, got, wanted)
        except (AssertionError, df.DataflowError) as error:
            if re.search(_REFUSALS, str(error)) and isinstance(error, df.GraphError):
                return "refused, as the docs say"
            shown = onnx.printer.to_text(model)
            raise AssertionError(
                f"{operator} {seed} on {backend}: {error}\n{shown}{feeds}"
            ) from error
    return "agree"


def main(seeds, *operators):
    warnings.simplefilter("error")
    onnxruntime.set_default_logger_severity(4)
    total = Counter()
    for operator in operators or sorted(CASES):
        outcomes = Counter()
        for seed in range(int(seeds)):
            try:
                outcomes[compare(operator, seed, varying=seed % 3 == 2)] += 1
            except AssertionError as error:
                outcomes["differ"] += 1
                sys.stdout.write(f"{error}\n\n")
        sys.stdout.write(f"== {operator}: {dict(outcomes)}\n")
        total += outcomes
    sys.stdout.write(f"== all: {dict(total)}\n")
    return total["differ"]


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
