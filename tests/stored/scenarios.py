"""The programs whose files are kept here, and what their streams are told to do.

Files name a program's nodes, so a scenario never changes once it has files: add another.
"""

import collections
import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import trio

import dataflow as df
from dataflow import flow, ops, signal
from tests.running import in_trio, open_stream
from tests.shared import packaged_silero

HERE = Path(__file__).parent
SMALL_MODEL = HERE / "small_model.onnx"


@dataclasses.dataclass(frozen=True)
class Scenario:
    build: Callable[[], df.Graph]
    before: list
    """Feeds for `step`, and functions of the stream. The snapshot is taken after them."""
    after: list
    operators: tuple | None = ()
    """What `df.load` needs, or None if the graph is too large to keep."""


def wave(count, start=0):
    """Samples that are exact in float32, whatever the processor."""
    at = np.arange(start, start + count)
    return ((at * at * 7 + at * 13) % 251 - 125).astype(np.float32) / 256


def phone_graph():
    graph = df.Graph("phone")
    narrow = signal.decode_pcm(graph.input("packets", dtype=bytes), "s16le")
    wide = signal.resample(narrow, 8000, 16000, passband=0.7, attenuation=60, block=32)
    audio = signal.biquad(wide, [0.978, -1.956, 0.978, 1, -1.956, 0.957], block=16)
    audio = signal.fir(audio * graph.parameter("gain", 1.0), [0.5, 0.25, 0.25], block=16)
    spectrum = signal.stft(audio, 32, 16, center=True)
    graph.output("audio", signal.istft(spectrum, 32, 16, center=True, like=audio))
    graph.output("bands", signal.log_mel(spectrum, 16000, bands=3, floor=1e-2))
    graph.output("level", abs(signal.frame(audio, 48, 40, name="frame")).max())
    late = signal.trim(signal.pad(narrow, before=3, after=5), skip=7, like=narrow)
    graph.output("echo", signal.encode_pcm(late, "mulaw"))
    return graph


def packets(*cuts):
    """They end inside samples."""
    data = (wave(400) * 32768).astype("<i2").tobytes()
    return [{"packets": data[start:end]} for start, end in itertools.pairwise(cuts)]


def model_graph():
    graph = df.Graph("model")
    model = df.load_onnx(SMALL_MODEL, state={"h_out": "h"})
    frames = signal.frame(graph.input("audio", (None,), sample_rate=8000), 12, 8)
    scores, best = model(frames[None, None] * graph.parameter("gain", 1.0), name="net")
    graph.output("scores", scores)
    graph.output("best", best)
    return graph


def silero_graph():
    graph = df.Graph("silero")
    model = df.load_onnx(packaged_silero(), state="auto", constants={"sr": 16000})
    graph.output("speech", model(signal.frame(graph.input("audio", (None,)), 576, 512)[None]))
    return graph


def chunks(*cuts):
    return [{"audio": wave(end - start, start)} for start, end in itertools.pairwise(cuts)]


class Mood(enum.Enum):
    CALM = 1
    LOUD = 2


@dataclasses.dataclass(frozen=True)
class Sentence:
    words: tuple
    mood: Mood


Reply = collections.namedtuple("Reply", "text length")


@df.operator(state=("words", "seen", "recent"))
class Sentences:
    def __init__(self):
        self.words, self.seen, self.recent = [], {}, collections.deque(maxlen=2)

    def __call__(self, word):
        self.words.append(word)
        self.seen[word] = self.seen.get(word, 0) + 1
        if word[-1] in ".!":
            yield from self.flush()

    def flush(self):
        if self.words:
            mood = Mood.LOUD if self.words[-1][-1] == "!" else Mood.CALM
            counted = tuple(f"{word}{self.seen[word]}" for word in self.words)
            self.recent.append(Sentence(counted, mood))
            self.words = []
            yield self.recent[-1]


@df.operator(timeout=5, retries=1, fallback=lambda error, sentence, style: Reply("sorry", 0))
async def answer(sentence, style):
    await trio.sleep(1)
    if sentence.mood is Mood.LOUD:
        raise ConnectionError("the line is down")
    return Reply(f"{' '.join(sentence.words)} ({int(style)})", len(sentence.words))


@df.operator
def describe(replies):
    return {"texts": [reply.text for reply in replies], "raw": replies[-1].text.encode()}


@df.operator(outputs=())
def log(reply):
    pass


def service_graph():
    graph = df.Graph("service")
    sentences = Sentences()(graph.input("words", dtype=object), name="sentences")
    replies = answer(sentences, graph.parameter("style", 1.0), name="answer")
    log(replies, name="log")
    graph.output("sentences", sentences)
    graph.output("pairs", describe(flow.window(replies, 2, name="pairs"), name="describe"))
    return graph


def words(text):
    return [{"words": word} for word in text.split()]


def joining_graph(shape):
    """Each input runs ahead of the next, so tokens wait at both joins and on the loop."""
    graph = df.Graph("joining")
    a, b, c = (graph.input(name, shape) for name in "abc")
    total = flow.memorize(np.zeros(3, np.float32), shape=shape, delay=2, name="total")
    carried = ops.multiply(total.previous.sum(), 0.5, name="carried")
    first = ops.add(ops.tanh(a * graph.parameter("gain", 2.0)), -b, name="first")
    graph.output("y", ops.multiply(total.feed(first + carried), ops.exp(c), name="second"))
    return graph


def rows(names, *lengths):
    return [{name: wave(n, ord(name) + at) for name in names} for at, n in enumerate(lengths)]


def joining(shape, sizes):
    """`sizes` has the length of each input's nth token."""
    before = [*rows("abc", sizes[0]), *rows("ab", *sizes[1:3]), *rows("a", *sizes[3:])]
    after = [lambda s: s.set(gain=3.0), *rows("c", *sizes[1:3]), *rows("bc", *sizes[3:])]
    return Scenario(lambda: joining_graph(shape), before, [*after, *rows("abc", sizes[0])])


def steering_graph():
    graph = df.Graph("steering")
    x = graph.input("x", ())

    def counted(value):
        calls = flow.memorize(np.float32(0), name="calls")
        return value + calls.feed(calls.previous + 1)

    small, large = flow.route(x, x > 2)
    slow = flow.memorize(x, delay=2, reset=x > 6, name="slow")
    graph.output("selected", flow.select(x > 2, -small, large * 10))
    graph.output("stacked", flow.stack(flow.repeat(x, 2), 4))
    graph.output("runs", flow.collect(x, x % 3 == 0))
    graph.output("first", flow.take(x, 2))
    graph.output("most", flow.take(x, 6))
    graph.output("merged", flow.merge(flow.keep(x, x > 4), flow.drop(x, x > 4)))
    graph.output("slow", slow.feed(slow.previous + x))
    graph.output("cond", flow.cond(x > 1, counted, ops.negative, x))
    graph.output("loop", *flow.while_loop(lambda a: a < 9, lambda a: a * 2, x))
    return graph


SCENARIOS = {
    "phone": Scenario(
        phone_graph,
        [*packets(0, 101, 160), lambda s: s.set(gain=0.5), *packets(160, 333)],
        [*packets(333, 420), lambda s: s.reset("frame"), *packets(420, 560)],
    ),
    "model": Scenario(
        model_graph,
        [*chunks(0, 21), lambda s: s.reset("net"), lambda s: s.set(gain=2.0), *chunks(21, 45)],
        [*chunks(45, 70), lambda s: s.reset(), *chunks(70, 90)],
    ),
    "silero": Scenario(silero_graph, chunks(0, 700, 1200), chunks(1200, 1700), operators=None),
    "service": Scenario(
        service_graph,
        [
            *words("good day. good night!"),
            lambda s: s.interrupt("answer"),
            lambda s: s.set(style=2.0),
            *words("so long. good"),
        ],
        [*words("bye. stop!"), lambda s: s.reset("sentences"), *words("good day")],
        operators=(Sentences, answer, describe, log),
    ),
    "fixed_joins": joining((3,), [3] * 5),
    "varying_joins": joining((None,), [2, 4, 1, 5, 3]),
    "steering": Scenario(
        steering_graph,
        [{"x": float(n)} for n in range(1, 6)],
        [{"x": float(n)} for n in range(6, 9)],
    ),
}


def play(program, *scripts, **options):
    """The outputs of each script, the last with the stream's end, and the snapshots between."""

    async def main():
        results, snapshots = [], []
        async with open_stream(program, **options) as stream:
            for script in scripts:
                if results:
                    snapshots.append(await stream.snapshot())
                given = []
                for action in script:
                    if callable(action):
                        action(stream)
                    else:
                        given.append(await stream.step(action))
                results.append(given)
            results[-1].append(await stream.finish())
        return [_joined(given) for given in results], snapshots

    return in_trio(main)


def hold_up(program):
    """A snapshot of the phone graph with its channels full, and firings that wait for room."""

    async def main():
        async with open_stream(program) as stream:
            await stream.send(*packets(0, 560))
            await trio.sleep(1)
            return await stream.snapshot()

    return in_trio(main)


def crash(program, record):
    """The service graph fails on a word that is no text."""
    with contextlib.suppress(df.NodeError):
        play(program, [*words("good day. so long."), {"words": 7}], record=record)


def _joined(steps):
    return {name: [plain(token) for step in steps for token in step[name]] for name in steps[0]}


def plain(token):
    """A token as JSON, by no code of the product's."""
    if isinstance(token, np.ndarray):
        return {
            "dtype": token.dtype.name,
            "shape": list(token.shape),
            "data": token.ravel().tolist(),
        }
    return repr(token)
