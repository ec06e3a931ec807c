"""Matrices that are singular, badly scaled or ill-conditioned."""

import functools

import numpy as np
import pytest
import trio

import dataflow as df

BACKENDS = pytest.mark.parametrize("backend", ["numpy", "native"])
SINGULAR = [
    np.zeros((3, 3)),
    np.ones((3, 3)),
    np.arange(1.0, 10).reshape(3, 3),
    np.arange(1.0, 10).reshape(3, 3) / 10,
    np.outer([1, 3, 7], [0.1, 0.7, 0.3]),
    np.array([[0.1, 5, 0.3], [0.7, 1, 2.1], [0.3, 2, 0.9]]),
]


@functools.cache
def program_of(function, backend):
    graph = df.Graph()
    graph.output("y", function(graph.input("a", (3, 3), "float64")))
    return df.compile(graph, backend)


@BACKENDS
@pytest.mark.parametrize("matrix", SINGULAR)
def test_a_singular_matrix_fails_its_node_after_the_results_before_it(matrix, backend):
    with pytest.raises(df.NodeError, match="got a singular one; add") as caught:
        program_of(np.linalg.inv, backend).run_static({"a": [np.eye(3), matrix, np.eye(3)]})
    assert (caught.value.node, len(caught.value.outputs["y"])) == ("inv", 1)
    assert isinstance(caught.value.__cause__, np.linalg.LinAlgError)


@BACKENDS
def test_cholesky_refuses_a_matrix_that_is_not_positive_definite(backend):
    with pytest.raises(df.NodeError, match="expected a positive definite matrix"):
        program_of(np.linalg.cholesky, backend).run_static({"a": [np.diag([1.0, -1, 1])]})


@BACKENDS
def test_scale_and_conditioning_do_not_make_a_matrix_singular(backend):
    rng = np.random.default_rng(0)
    scales = 10.0 ** rng.integers(-12, 12, (2, 50, 3))
    matrices = [
        *(scales[0][..., None] * rng.normal(size=(50, 3, 3)) * scales[1][:, None]),
        np.array([[1, 1, 1], [0, 1e-30, 1], [0, 0, 1e-60]]),
        np.ones((3, 3)) + 1e-9 * np.eye(3),
        np.ones((3, 3)) + np.diag([1, np.inf, 1]),  # as for a reading that is missing
        np.full((3, 3), np.nan),
    ]
    found = program_of(np.linalg.inv, backend).run_static({"a": matrices})["y"]
    np.testing.assert_allclose(found, np.linalg.inv(matrices), rtol=1e-4)


def test_streams_that_share_a_call_with_a_singular_matrix_are_unharmed():
    results = {}

    async def client(supervisor, scale):
        try:
            async with supervisor.open_stream() as stream:
                results[scale] = (await stream.step({"a": scale * np.eye(3)}))["y"][0][0, 0]
        except df.NodeError as error:
            results[scale] = error.node

    async def main():
        program = program_of(np.linalg.inv, "native")
        async with df.open_supervisor(program) as supervisor, trio.open_nursery() as nursery:
            for scale in (1, 0, 2, 4):
                nursery.start_soon(client, supervisor, scale)

    trio.run(main)
    assert results == {1: 1, 0: "inv", 2: 0.5, 4: 0.25}
