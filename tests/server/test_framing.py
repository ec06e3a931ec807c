"""The server and the command cut the same frames, and fit them to the same inputs."""

import numpy as np
import pytest

import dataflow as df
from dataflow.cli.models import GraphModel
from dataflow.cli.noise import noise_for
from dataflow.cli.options import ModelOptions
from dataflow.server import Application, Limits, Model
from tests.oracle import windows
from tests.server.serving import in_thread

SAMPLES = np.arange(1, 24, dtype="<f4")
FITS = {
    (6,): (6,),
    (2, 3): (2, 3),
    (None,): (6,),
    (1, None): (1, 6),
    (None, 6): (1, 6),
    (None, None): (1, 6),
    (None, 2, 3): (1, 2, 3),
    None: (6,),
}
NAMES = {shape: f"m{number}" for number, shape in enumerate(FITS)}


def echo(shape):
    graph = df.Graph("echo")
    graph.output("y", graph.input("x", shape, "float32"))
    return graph


@pytest.fixture(scope="module")
def site():
    models = {NAMES[s]: Model(df.compile(echo(s), "numpy"), frame=6, hop=4) for s in FITS}
    with in_thread(Application(models, limits=Limits(drain_seconds=0.01))) as server:
        yield server


@pytest.mark.parametrize("shape", FITS, ids=str)
def test_serve_run_and_bench_agree(site, succeeds, shape, tmp_path):
    expected = np.reshape(windows([SAMPLES], 6, 4), (6, *FITS[shape]))
    with site.stream(NAMES[shape], encoding="f32le") as talk:
        for piece in np.split(SAMPLES, [2, 5, 20]):
            talk.send(piece.tobytes())
        np.testing.assert_array_equal(np.float32(talk.finish()), expected, strict=True)

    source, samples, result = (tmp_path / name for name in ("echo.py", "x.npy", "y.npy"))
    source.write_text(f"from {__name__} import echo\ngraph = echo({shape})\n")
    np.save(samples, SAMPLES)
    succeeds("run --frame 6 --hop 4 --backend numpy", f"{source}:graph", samples, "-o", result)
    np.testing.assert_array_equal(np.load(result).ravel(), expected.ravel())

    model = GraphModel(source, echo(shape), ModelOptions(state={}, settings={}, shapes={}))
    assert noise_for(model, model.graph(), 6)[0]["x"].shape == FITS[shape]


@pytest.mark.parametrize("port", [{"shape": (5,)}, {"shape": (2, None)}, {"dtype": bytes}])
def test_an_input_that_no_frame_fits_is_refused(port):
    graph = df.Graph()
    graph.output("y", graph.input("x", **port))
    with pytest.raises(df.UsageError, match="no input holds a frame of 6 samples"):
        Model(df.compile(graph, "numpy"), frame=6)
