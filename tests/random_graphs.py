"""Seeded random graphs, with cycles, mixed rates, fan-out, parameters, Python nodes and nesting.

A `Recipe` is plain data: step n makes value n from earlier ones. `Recipe.graph` builds it, and
`tests.oracle` interprets it without the package.
"""

import itertools
import random
import types
from fractions import Fraction

import attrs
import numpy as np

import dataflow as df
from dataflow import flow, ops, signal

WIDTH = 3
"""The last axis of every token but the audio."""

WEIGHTS = np.random.default_rng(0).uniform(-0.5, 0.5, (WIDTH, WIDTH)).astype(np.float32)

# Each takes `ops` or NumPy. All are continuous and tame, so rounding errors stay small.
FORMULAS = {
    "tanh": lambda lib, x: lib.tanh(x),
    "affine": lambda lib, x: x * 0.5 + 0.25,
    "project": lambda lib, x: x @ WEIGHTS,
    "centre": lambda lib, x: x - x.mean(axis=-1, keepdims=True),
    "reverse": lambda lib, x: x[..., ::-1],
    "ones": lambda lib, x: lib.ones_like(x),
    "mix": lambda lib, x, y: (x + y) * 0.5,
    "gate": lambda lib, x, y: lib.tanh(x) * lib.tanh(y),
    "maximum": lambda lib, x, y: lib.maximum(x, y),
}
UNARY, BINARY = list(FORMULAS)[:6], list(FORMULAS)[6:]


@attrs.frozen
class Step:
    kind: str
    operands: tuple[int, ...]
    options: dict
    shape: tuple
    rate: Fraction | None
    """Tokens per period. Only values of one rate are joined. None is for audio and producers."""
    paced: bool
    """It derives from an input or a Pop of a constant, by a path that crosses no `previous`."""


@attrs.frozen
class Recipe:
    seed: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def graph(self, *, nested=True):
        graph = df.Graph(f"random{self.seed}")
        builder = _Builder(graph, random.Random(self.seed) if nested else None)
        values = builder.extend([], self.steps)
        for number in self.outputs:
            graph.output(f"v{number}", values[number])
        return graph

    def function(self, graph, output):
        """One of its outputs, as a function of its inputs. Its parameters go on `graph`."""
        parameters = {
            step.options["name"]: graph.parameter(step.options["name"], step.options["default"])
            for step in self._of_kind("parameter")
        }

        def function(inputs):
            ports = types.SimpleNamespace(
                input=lambda name, _: inputs[name], parameter=lambda name, _: parameters[name]
            )
            return _Builder(ports, None).extend([], self.steps)[output]

        return function

    def feeds(self, chunk_sizes=(5, 0, 1, 11)):
        """Tokens for each input. The chunk sizes, used in turn, change only how audio is cut."""
        rng = np.random.default_rng(self.seed)
        feeds = {}
        for step in self._of_kind("input"):
            if step.shape == (None,):
                feeds[step.options["name"]] = chunked(_noise(rng, step.options["n"]), chunk_sizes)
            else:
                feeds[step.options["name"]] = list(_noise(rng, step.options["n"], *step.shape))
        return feeds

    def parameters(self):
        """A value other than the default for each parameter."""
        rng = np.random.default_rng(self.seed)
        return {step.options["name"]: _noise(rng, WIDTH) for step in self._of_kind("parameter")}

    def sourced(self):
        """The outputs that no input holds back, which run as far ahead as channels have room."""
        held = set()
        for number, step in enumerate(self.steps):
            if step.kind == "input" or (step.paced and held.intersection(step.operands)):
                held.add(number)
        return {f"v{number}" for number in self.outputs if number not in held}

    def _of_kind(self, kind):
        return [step for step in self.steps if step.kind == kind]


def chunked(samples, sizes):
    chunks, start, sizes = [], 0, itertools.cycle(sizes)
    while start < len(samples):
        chunks.append(samples[start : (start := start + next(sizes))])
    return chunks


def random_recipe(seed, *, audio=None):
    """With `audio`, the first input takes chunks of any length. By default the seed decides."""
    return _Generator(seed).recipe(audio)


def _noise(rng, *shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)


class _Generator:
    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.steps = []
        self.open_loops = []
        self.late = set()
        """Values behind a Stack or Frame in an open loop, which it has too few tokens for."""

    def recipe(self, audio):
        self.add_inputs(self.random.random() < 0.5 if audio is None else audio)
        moves = [self.unary, self.binary, self.binary, self.open_loop, self.close_loop] * 2
        moves += [self.python, self.scale, self.stack, self.pop, self.pop, self.frame]
        moves += [self.counter, self.block_loop, self.table]
        for _ in range(self.random.randint(2, 14)):
            self.random.choice(moves)()
        while self.open_loops:
            self.close_loop()
        read = {operand for step in self.steps for operand in step.operands}
        outputs = [
            number
            for number in self.candidates(lambda step: step.options.get("endless") is None)
            if self.random.random() < (0.1 if number in read else 0.8)
        ]
        return Recipe(self.seed, tuple(self.steps), tuple(outputs or [self.pick_paced()]))

    def add(self, kind, operands=(), *, shape=None, rate=None, paced=None, **options):
        """By default a value has its first operand's shape and rate."""
        sources = [self.steps[operand] for operand in operands]
        if sources:
            shape, rate = shape or sources[0].shape, rate or sources[0].rate
        if paced is None:
            paced = any(source.paced for source in sources)
        if self.late.intersection(operands):
            self.late.add(len(self.steps))
        self.steps.append(Step(kind, tuple(operands), options, shape, rate, paced))
        return len(self.steps) - 1

    def candidates(self, suits):
        return [n for n, step in enumerate(self.steps) if step.rate and suits(step)]

    def pick(self, suits=lambda step: True):
        """A value that ends, with a bias to the newest so that graphs get deep."""
        found = self.candidates(lambda step: "endless" not in step.options and suits(step))
        return max(self.random.choices(found, k=2)) if found else None

    def pick_paced(self):
        return self.pick(lambda step: step.paced)

    def add_inputs(self, audio):
        count, one = self.random.choice([0, 1, 5, 6, 12, 12, 12]), Fraction(1)
        if audio:
            hop = self.random.randint(1, WIDTH)
            samples = max(0, count * hop - self.random.randrange(hop))
            chunks = self.add("input", shape=(None,), paced=True, name="audio", n=samples)
            self.add("frame", [chunks], shape=(WIDTH,), rate=one, size=WIDTH, hop=hop)
        for name in ["x", "y"][audio : self.random.randint(1, 2)]:
            length = count + self.random.choice([0, 0, 0, 1, 3])
            self.add("input", shape=(WIDTH,), rate=one, paced=True, name=name, n=length)

    def unary(self):
        self.add(self.random.choice(UNARY), [self.pick()])

    def binary(self):
        first = self.pick()
        like = self.steps[first]
        second = self.pick(lambda step: (step.shape, step.rate) == (like.shape, like.rate))
        self.add(self.random.choice(BINARY), [first, second])

    def python(self):
        self.add("python", [self.pick()])

    def scale(self):
        value, default = self.pick(), _noise(self.numbers, WIDTH)
        gain = self.add("parameter", shape=(WIDTH,), name=f"p{len(self.steps)}", default=default)
        self.add("gate", [value, gain])

    def stack(self):
        value = self.pick(lambda step: len(step.shape) < 3)
        like, n = self.steps[value], self.random.randint(1, 3)
        self.delayed(self.add("stack", [value], shape=(n, *like.shape), rate=like.rate / n, n=n))

    def pop(self):
        if (value := self.pick(lambda step: len(step.shape) > 1)) is not None:
            like = self.steps[value]
            self.add("pop", [value], shape=like.shape[1:], rate=like.rate * like.shape[0])

    def frame(self):
        if (value := self.pick(lambda step: len(step.shape) == 1 and step.rate < 4)) is not None:
            hop = self.random.randint(1, WIDTH)
            rate = self.steps[value].rate * WIDTH / hop
            self.delayed(self.add("frame", [value], rate=rate, size=WIDTH, hop=hop))

    def delayed(self, value):
        if self.open_loops:
            self.late.add(value)

    def table(self):
        value = self.pick_paced()
        like = self.steps[value]
        data = _noise(self.numbers, self.random.choice([2, 12, 40]), *like.shape)
        rows = self.add("table", shape=like.shape, rate=like.rate, paced=True, data=data)
        self.add("mix", [value, rows])

    def memorize(self, value, **options):
        like = self.steps[value]
        options = {"delay": self.random.choice([1, 1, 1, 2, 3]), "steps": None} | options
        if self.random.random() < 0.15 and "endless" not in options:
            return self.add("previous", [value], paced=False, **options)
        initial = _noise(self.numbers, *like.shape)
        return self.add("previous", shape=like.shape, rate=like.rate, initial=initial, **options)

    def open_loop(self):
        value = self.pick(lambda step: step.paced and not self.is_late(step))
        state = self.memorize(value, steps=self.random.choice([None] * 6 + [0, 1, 4]))
        self.open_loops.append(state)
        if self.random.random() < 0.5:
            state = self.add(self.random.choice(UNARY), [state])
        self.add(self.random.choice(BINARY), [value, state])

    def is_late(self, step):
        return any(step is self.steps[number] for number in self.late)

    def close_loop(self):
        if self.open_loops:
            state = self.open_loops.pop(self.random.randrange(len(self.open_loops)))
            like = self.steps[state].shape, self.steps[state].rate
            fed = self.pick(lambda s: s.paced and (s.shape, s.rate) == like and not self.is_late(s))
            self.add("feed", [fed], state=state)
        if not self.open_loops:
            self.late.clear()

    def block_loop(self):
        """A cycle through a Stack and a Pop, with just enough initial tokens."""
        value, n = self.pick_paced(), self.random.randint(2, 3)
        like, state = self.steps[value], self.memorize(value, delay=n)
        mixed = self.add("mix", [value, state])
        block = self.add("stack", [mixed], shape=(n, *like.shape), rate=like.rate / n, n=n)
        self.delayed(block)
        self.add("feed", [self.add("pop", [block], shape=like.shape, rate=like.rate)], state=state)

    def counter(self):
        """A cycle with no input upstream, which only its being joined brings to an end."""
        value = self.pick_paced()
        state = self.memorize(value, endless=True)
        current = self.add(
            "feed", [self.add("affine", [state], endless=True)], state=state, endless=True
        )
        self.add("mix", [value, self.random.choice([state, current])])


class _Builder:
    def __init__(self, graph, nesting):
        self.graph, self.nesting = graph, nesting
        self.loops = {}

    def extend(self, values, steps):
        """The values, and one more for each step. Random runs of steps become meta-operators."""
        values = list(values)
        while steps:
            if self.nesting and self.nesting.random() < 0.3:
                length = self.nesting.randint(1, len(steps))
                inner = df.meta_operator(lambda *given, steps: self.extend(given, steps))
                values, steps = inner(*values, steps=steps[:length]), steps[length:]
            else:
                values.append(self.make(len(values), steps[0], values))
                steps = steps[1:]
        return values

    def make(self, number, step, values):
        operands, options = [values[operand] for operand in step.operands], step.options
        match step.kind:
            case "input":
                return self.graph.input(options["name"], step.shape)
            case "parameter":
                return self.graph.parameter(options["name"], options["default"])
            case "table":
                return flow.pop(options["data"])
            case "pop":
                return flow.pop(*operands)
            case "stack":
                return flow.stack(*operands, options["n"])
            case "frame":
                return signal.frame(*operands, options["size"], options["hop"])
            case "python":
                return df.operator(shape=step.shape, dtype="float32")(negate)(*operands)
            case "previous":
                initial = operands[0] if operands else options["initial"]
                loop = flow.memorize(initial, delay=options["delay"], steps=options["steps"])
                self.loops[number] = loop
                return loop.previous
            case "feed":
                return self.loops[options["state"]].feed(*operands)
        return FORMULAS[step.kind](ops, *operands)


def negate(token):
    return -token
