"""Names that load on first use, and the pause of the garbage collector as they do."""

import gc
import subprocess
import sys

import pytest

import dataflow as df
from dataflow.gc_pause import gc_paused

FIRST_USES = """
import sys
import dataflow as df, dataflow.testing

assert issubclass(df.NaNWarning, df.DataflowWarning) and issubclass(df.NodeError, Exception)
assert not hasattr(df, "misspelt") and "Graph" in dir(df)
assert "numpy" not in sys.modules
assert (df.Graph().input("x", (2,)) + 1).shape == (2,)
assert not {"llvmlite", "onnx"} & set(sys.modules)
"""


def test_a_name_loads_what_it_needs_and_no_more():
    done = subprocess.run([sys.executable, "-c", FIRST_USES], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_misspelt_name():
    with pytest.raises(AttributeError, match="Grpah"):
        _ = df.Grpah


def test_a_pause_that_ends_just_as_another_begins_leaves_the_collector_on(monkeypatch):
    first, isenabled = gc_paused(), gc.isenabled
    first.__enter__()

    def ask_and_then_switch_threads():
        answer = isenabled()
        first.__exit__(None, None, None)
        return answer

    monkeypatch.setattr(gc, "isenabled", ask_and_then_switch_threads)
    with gc_paused():
        pass
    assert isenabled()


def test_a_collector_that_the_program_turned_off_stays_off():
    gc.disable()
    try:
        with gc_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
