"""A sample rate follows its signal through a graph, and two that disagree are refused."""

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops, signal
from dataflow.graph.ports import declare_inferred_rates
from tests.signal.streaming import noise

opaque = df.operator(lambda x: x, shape=(None,), dtype="float32")


def graph_of(build, rate=None, output_rate=None, shape=(None,), dtype="float32"):
    graph = df.Graph()
    x = graph.input("x", shape, dtype, sample_rate=rate)
    graph.output("y", build(x), sample_rate=output_rate)
    return graph


def rates_of(graph):
    declare_inferred_rates(graph)
    return graph.input_rates.get("x"), graph.output_rates.get("y")


STAGES = [
    lambda x, rate: signal.resample(x, rate, rate * 3 // 2, attenuation=50, passband=0.5),
    lambda x, rate: signal.fir(x, [0.5, 0.5]) * 2,
    lambda x, rate: signal.biquad(x, [1, 1, 0, 2, 1, 0]),
    lambda x, rate: x[::2],
    lambda x, rate: ops.stack([x, x], axis=1).reshape(-1),
    lambda x, rate: signal.mono(ops.stack([x, -x], axis=1)),
    lambda x, rate: ops.tanh(x[None])[0] - x.mean(),
    lambda x, rate: signal.trim(signal.pad(x, after=3), skip=3),
    lambda x, rate: signal.istft(signal.stft(x, 16, 4), 16, 4),
    lambda x, rate: signal.overlap_add(signal.frame(x, 8)[::2], 4),
    lambda x, rate: signal.overlap_add(flow.stack(signal.frame(x, 4), 2).reshape(8), 8),
    lambda x, rate: signal.decode_pcm(signal.encode_pcm(x)),
]


@pytest.mark.parametrize("seed", range(12))
def test_the_inferred_rate_is_the_count_of_samples_that_a_second_gives(seed):
    graph, rate = df.Graph(), 4000
    x = graph.input("x", (None,), sample_rate=rate)
    for count, stage in enumerate([seed, *np.random.default_rng(seed).choice(len(STAGES), 2)]):
        graph.output(f"y{count}", x := STAGES[stage](x, rate))
        declare_inferred_rates(graph)
        rate = graph.output_rates[f"y{count}"]
    made = df.compile(graph, "numpy").run_static({"x": [noise(4000)]})
    for name, chunks in made.items():
        assert sum(map(len, chunks)) == pytest.approx(graph.output_rates[name], rel=0.03)


@pytest.mark.parametrize(
    ("build", "output_rate", "expected"),
    [
        (lambda x: signal.resample(x[::2], 24000, 16000), None, (48000, 16000)),
        (lambda x: signal.resample(x, 8000, 8000), None, (8000, 8000)),
        (lambda x: signal.log_mel(signal.stft(x, 64, 16), 22050, 4), None, (22050, None)),
        (lambda x: x[::3] * 2, 16000, (48000, 16000)),
        (lambda x: signal.frame(x, 64), 8000, (8000, 8000)),
        (lambda x: x * 2, None, (None, None)),
        (opaque, 16000, (None, 16000)),
    ],
)
def test_one_statement_settles_the_rest(build, output_rate, expected):
    assert rates_of(graph_of(build, output_rate=output_rate).copy()) == expected


def test_stretching_in_time_keeps_the_rate():
    graph = graph_of(lambda x: signal.istft(signal.stft(x, 64, 8), 64, 16), 8000)
    assert rates_of(graph) == (8000, 8000)


def test_g711_is_at_8_khz_unless_something_says_otherwise():
    def rates(build, rate=None):
        decoded = graph_of(lambda x: build(signal.decode_pcm(x, "alaw")), rate, None, None, bytes)
        return rates_of(decoded)

    assert rates(lambda x: x[::2]) == (8000, 4000)
    assert rates(lambda x: x, 16000) == (16000, 16000)
    assert rates(lambda x: signal.resample(x, 16000, 8000)) == (16000, 8000)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: signal.resample(x, 8000, 16000),
        lambda x: signal.resample(signal.resample(x, 48000, 16000), 48000, 8000),
        lambda x: signal.log_mel(signal.stft(x, 64, 16) * 2, 16000, 4),
    ],
)
def test_an_operator_for_another_rate_is_refused_where_it_is_added(build):
    with pytest.raises(df.GraphError, match=r"test_sample_rates.py.*for audio at \d+ Hz, but gets"):
        graph_of(build, 48000)


@pytest.mark.parametrize(
    ("build", "output_rate", "message"),
    [
        (lambda x: x[::2], 16000, "output 'y' is for audio at 16000 Hz, but gets audio at 8000"),
        (lambda x: x + x[::2], None, "joins audio at 16000 Hz with audio at 8000 Hz"),
        (lambda x: signal.trim(x[::2], like=x), None, "joins audio"),
        (lambda x: signal.frame(x, 8) + signal.frame(x[::2], 8), None, "joins audio"),
    ],
)
def test_rates_that_disagree_are_refused(build, output_rate, message):
    with pytest.raises(df.GraphError, match=message):
        rates_of(graph_of(build, 16000, output_rate))


def test_frames_of_equal_duration_may_meet():
    graph = graph_of(lambda x: signal.frame(x, 8)[::2] + signal.frame(x[::2], 4), 16000)
    assert rates_of(graph) == (16000, None)


def test_an_input_takes_the_rate_of_what_it_meets():
    graph = df.Graph()
    graph.output("y", graph.input("x", (None,)) + graph.input("z", (None,), sample_rate=8000))
    assert rates_of(graph) == (8000, 8000)


def test_a_join_checks_the_rate_of_its_merge_point_and_an_edit_can_mend_it():
    host = df.Graph()
    host.merge_point("x", x := host.input("x", (None,), sample_rate=48000))
    guest = graph_of(lambda x: x * 2, 16000)
    with pytest.raises(df.GraphError, match="input 'x' is for audio at 16000 Hz, but gets"):
        host.join(guest)
    host.insert(x, lambda x: signal.resample(x, 48000, 16000))
    host.join(guest)
    assert rates_of(host) == (48000, 16000)


def test_log_mel_takes_an_odd_size_from_its_stft():
    graph = df.Graph()
    spectrum = signal.stft(graph.input("x", (None,)), 51, 20) * 0.5
    graph.output("told", signal.log_mel(spectrum, 2000, 8, size=51))
    graph.output("found", signal.log_mel(spectrum, 2000, 8))
    made = df.compile(graph, "numpy").run_static({"x": [noise(200)]})
    np.testing.assert_array_equal(made["found"], made["told"])
    for wrong in (
        lambda: signal.log_mel(spectrum, 2000, size=50),
        lambda: signal.istft(spectrum, 50, 20),
    ):
        with pytest.raises(df.GraphError, match="the size of the stft, 51, got 50"):
            wrong()
