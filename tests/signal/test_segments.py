"""`speech_segments`, against silero-vad's own code."""

import functools
import runpy
import sys
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import soundfile

import dataflow as df
from dataflow import flow, signal, testing
from tests.shared import CLIP, SHARED, needs_shared, packaged_silero

RATE, HOP = 16_000, 512


@functools.cache
def silero_timestamps():
    """The half of `get_speech_timestamps` that follows the model. Only the other needs torch."""
    with mock.patch.dict(sys.modules, torch=mock.MagicMock()):
        names = runpy.run_path(str(packaged_silero().parents[1] / "utils_vad.py"))
    return names["get_speech_timestamps_from_probs"]


def expected(scores, length, rate=RATE, max_length=30, **options):
    names = {
        "min_speech": "min_speech_duration_ms",
        "min_silence": "min_silence_duration_ms",
        "min_pause": "min_silence_at_max_speech",
        "padding": "speech_pad_ms",
    }
    found = silero_timestamps()(
        [float(each) for each in scores],
        rate,
        options.pop("threshold", 0.5),
        neg_threshold=options.pop("end_threshold", None),
        max_speech_duration_s=max_length or np.inf,
        audio_length_samples=length,
        **{names[name]: round(1000 * seconds) for name, seconds in options.items()},
    )
    return [(each["start"], each["end"]) for each in found]


def places(segments, rate=RATE):
    return [(round(each.start * rate), round(each.end * rate)) for each in segments]


def given_scores(rate=RATE, hop=HOP, **options):
    graph = df.Graph()
    audio, scores = graph.input("audio", (None,)), graph.input("scores", ())
    events, segments = signal.speech_segments(audio, scores, rate, hop=hop, **options)
    graph.output("events", events)
    graph.output("segments", segments)
    return df.compile(graph, "numpy")


def by_level(**options):
    """At 100 Hz, where each sample is its own score."""
    graph = df.Graph()
    audio = graph.input("audio", (None,))
    options = {"min_speech": 0.02, "min_silence": 0.03, "padding": 0.01} | options
    threshold = graph.parameter("threshold", 0.5)
    events, segments = signal.speech_segments(
        audio, signal.frame(audio, 1), 100, threshold=threshold, name="speech", **options
    )
    graph.output("events", events)
    graph.output("segments", segments)
    return graph


def levels(drawing):
    return np.array([{"#": 0.9, "+": 0.4, ".": 0.0}[each] for each in drawing], np.float32)


def plain(out):
    return out["events"], [(*each[:2], each.samples.tolist()) for each in out["segments"]]


@pytest.mark.parametrize("seed", range(6))
def test_random_scores_and_options_give_sileros_segments(seed):
    random, total = np.random.default_rng(seed), 0
    for _ in range(40):
        rate, hop = [(16_000, 512), (8000, 256)][random.integers(2)]
        options = {
            "threshold": random.choice([0.1, 0.5, 0.7]),
            "end_threshold": random.choice([None, 0.05, 0.1]),
            "min_speech": random.choice([0, 0.064, 0.25, 0.8]),
            "min_silence": random.choice([0, 0.1, 0.128, 0.5]),
            "min_pause": random.choice([0, 0.064, 0.098]),
            "padding": random.choice([0, 0.03, 0.032, 0.2]),
            "max_length": random.choice([None, 0.5, 1, 2]),
        }
        runs = random.geometric(random.choice([0.1, 0.4]), 25)
        scores = np.repeat(random.choice([0, 0.07, 0.35, 0.5, 0.6, 0.9, 0.9], 25), runs)
        scores = scores.astype(np.float32)
        audio = np.arange(len(scores) * hop - random.integers(hop), dtype=np.float32)
        chunks = np.split(audio, np.sort(random.integers(len(audio), size=random.integers(30))))
        out = given_scores(rate, hop, **options).run_static(
            {"audio": chunks, "scores": list(scores)}
        )
        found = places(out["segments"], rate)
        assert found == expected(scores, len(audio), rate, **options), options
        assert [bool(each) for each in out["events"]] == [True, False] * len(found)
        for (start, end), segment in zip(found, out["segments"], strict=True):
            np.testing.assert_array_equal(segment.samples, audio[start:end])
            assert end - start <= rate * (options["max_length"] or np.inf)
        total += len(found)
    assert total > 100


@pytest.mark.parametrize(
    "path",
    [CLIP]
    + [
        pytest.param(SHARED / "audio" / name, marks=needs_shared)
        for name in ("198-209-0000.wav", "3436-172162-0000.wav")
    ],
    ids=lambda path: path.stem,
)
def test_speech_gives_sileros_segments(path):
    samples = soundfile.read(path, dtype="float32")[0]
    session, scores = onnxruntime.InferenceSession(packaged_silero()), []
    padded, state = np.pad(samples, (64, HOP)), np.zeros((2, 1, 128), np.float32)
    for start in range(0, len(samples), HOP):
        window = padded[None, start : start + 576]
        score, state = session.run(None, {"input": window, "state": state, "sr": np.array(RATE)})
        scores.append(score.item())

    graph = df.Graph()
    audio = graph.input("audio", (None,))
    silero = df.load_onnx(packaged_silero(), state="auto", constants={"sr": RATE})
    score = silero(signal.frame(audio, 576, HOP)[None])
    cases = {"default": {}, "cut": {"max_length": 1, "min_silence": 0.5, "padding": 0.1}}
    for name, options in cases.items():
        graph.output(name, signal.speech_segments(audio, score, RATE, **options)[1])
    out = df.compile(graph).run_static({"audio": np.array_split(samples, 50)})
    for name, options in cases.items():
        assert places(out[name]) == expected(scores, len(samples), **options) != []


def test_each_event_comes_at_the_first_sample_that_settles_it():
    arrivals = []
    with df.compile(by_level()).open_static_stream() as stream:
        #                                   0123456789012345678901
        for at, level in enumerate(levels("+.##.....#+#+.#+.+..+.")):
            out = stream.step({"audio": [level]})
            arrivals += [(at, *each[:2]) for each in out["events"] + out["segments"]]
    assert arrivals == [(11, True, 0.09), (19, False, 0.16), (19, 0.08, 0.17)]


DRAWING = "..####.###....#.....#######.#########....####"


def test_chunks_and_schedules_change_nothing():
    graph = by_level(max_length=0.1, min_pause=0)
    testing.assert_chunk_invariant(graph, {"audio": levels(DRAWING)})
    testing.assert_schedule_invariant(graph, {"audio": np.array_split(levels(DRAWING), 9)})


def test_a_snapshot_at_any_sample_a_reset_a_saved_graph_and_a_replay(tmp_path):
    graph, audio = by_level(max_length=0.1, min_pause=0, padding=0.03), levels(DRAWING)
    program = df.compile(graph)
    whole = plain(program.run_static({"audio": [audio]}, record=tmp_path / "run.mcap"))
    assert df.replay(tmp_path / "run.mcap", program).matches
    assert not df.replay(tmp_path / "run.mcap", df.compile(by_level())).matches
    df.save(graph, tmp_path / "saved.onnx")
    saved = df.compile(df.load(tmp_path / "saved.onnx"))
    assert plain(saved.run_static({"audio": [audio]})) == whole
    for cut in range(len(audio)):
        with program.open_static_stream() as stream:
            before, snapshot = stream.step({"audio": audio[:cut]}), stream.snapshot()
            stream.reset()
            again, tail = stream.step({"audio": audio}), stream.finish()
        after = program.run_static({"audio": [audio[cut:]]}, restore=snapshot)
        assert plain({name: before[name] + after[name] for name in after}) == whole
        assert plain({name: again[name] + tail[name] for name in tail}) == whole


@pytest.mark.parametrize("level", [0, 1])
def test_endless_silence_or_speech_is_not_held(level):
    with df.compile(by_level(max_length=1)).open_static_stream() as stream:
        sizes = []
        for _ in range(30):
            stream.step({"audio": np.full(97, level, np.float32)})
            sizes.append(len(stream.snapshot()))
    assert max(sizes[15:]) < max(sizes[:3]) + 400


def test_a_threshold_can_be_set_and_only_starts_interrupt():
    graph = by_level()
    graph.output("held", flow.stack(graph.input("x", ()), 2, name="pair"))
    flow.interrupt("pair", when=graph.outputs["events"])
    with df.compile(graph).open_static_stream() as stream:
        assert stream.step({"audio": levels("++++++"), "x": 1.0})["events"] == []
        stream.set(threshold=0.3)
        assert stream.step({"audio": levels("++++++")})["events"] == [(True, 0.06)]
        assert stream.step({"x": 2.0})["held"] == []
        assert stream.step({"audio": levels("......")})["events"] == [(False, 0.12)]
        assert stream.step({"x": 3.0})["held"][0].tolist() == [2, 3]


def test_a_python_detector_on_a_telephone_call_in_stereo():
    graph = df.Graph()
    audio = signal.decode_pcm(graph.input("pcm", dtype=bytes), "s8", channels=2)
    is_loud = df.operator(lambda frame: bool(frame.max() > 0.1))(signal.frame(audio, 80))
    with pytest.raises(df.GraphError, match="give it as hop="):
        signal.speech_segments(audio, is_loud, 8000)
    graph.output("segments", signal.speech_segments(audio, is_loud, 8000, hop=80, padding=0)[1])
    pcm = bytes(1600) + b"\x40" * 8000 + bytes(4000)
    ((start, end, samples),) = df.compile(graph).run_static({"pcm": [pcm]})["segments"]
    assert (start, end, samples.shape) == (0.1, 0.6, (4000, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hop": 2}, "a score for each 1 samples, but hop=2"),
        ({"padding": -1}, "padding= to be 0 or more seconds"),
        ({"min_speech": "long"}, "min_speech= must be a finite number"),
        ({"max_length": 0}, "max_length= to hold two hops and the padding, 0.04 s"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(df.GraphError, match=f"signal.speech_segments .*{message}"):
        by_level(**options)


def test_bad_thresholds_rates_and_scores_are_refused():
    with pytest.raises(df.GraphError, match="end_threshold <= threshold"):
        given_scores(end_threshold=0.6)
    with pytest.raises(df.NodeError, match="end_threshold <= threshold"):
        df.compile(by_level(end_threshold=0.6)).run_static({"audio": [[0.0]]})
    with pytest.raises(df.NodeError, match="the score at 0.02 s is NaN"):
        df.compile(by_level()).run_static({"audio": [[0, 0, np.nan]]})
    with pytest.raises(df.NodeError, match="got 200 scores for 51200 samples; set hop="):
        given_scores().run_static({"audio": [np.zeros(51_200)], "scores": [0.0] * 200})
    audio = df.Graph().input("audio", (None,), sample_rate=8000)
    with pytest.raises(df.GraphError, match="16000 Hz, but gets audio at 8000 Hz"):
        signal.speech_segments(audio, signal.frame(audio, 1), RATE)
    with pytest.raises(df.GraphError, match="the score to be one number"):
        signal.speech_segments(audio, signal.frame(audio, 2), 8000)
