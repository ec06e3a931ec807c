"""What a recipe means, with no actor or channel: the least fixed point of its sequences.

Each step is a function from its operands' whole sequences to its own. Starting from empty ones,
they are applied until none grows. A Frame pads its tail only once all before it has settled.
"""

import numpy as np

from tests.random_graphs import FORMULAS

_ENDLESS = 400
"""More tokens than any sequence that a counter is joined with."""


def expected_outputs(recipe, feeds, parameters=None):
    oracle = _Oracle(recipe.steps, {**feeds, **(parameters or {})})
    oracle.settle()
    for number, step in enumerate(recipe.steps):
        if step.kind == "frame":
            oracle.padded.add(number)
            oracle.settle()
    return {f"v{number}": oracle.sequences[number] for number in recipe.outputs}


class _Oracle:
    def __init__(self, steps, given):
        self.steps, self.given = steps, given
        self.sequences = [[] for _ in steps]
        self.fed = {step.options["state"]: n for n, step in enumerate(steps) if step.kind == "feed"}
        self.padded = set()

    def settle(self):
        lengths = None
        while lengths != (lengths := [len(sequence) for sequence in self.sequences]):
            for number, step in enumerate(self.steps):
                self.sequences[number] = self.sequence(number, step)

    def sequence(self, number, step):
        operands, options = [self.sequences[n] for n in step.operands], step.options
        match step.kind:
            case "input":
                return self.given[options["name"]]
            case "parameter":
                return [self.given.get(options["name"], options["default"])] * _ENDLESS
            case "table":
                return list(options["data"])
            case "pop":
                return [row for token in operands[0] for row in token]
            case "stack":
                (tokens,), n = operands, options["n"]
                return [np.stack(tokens[i : i + n]) for i in range(0, len(tokens) - n + 1, n)]
            case "frame":
                return windows(operands[0], options["size"], options["hop"], number in self.padded)
            case "python":
                return [-token for token in operands[0]]
            case "previous":
                first = operands[0][:1] if operands else [options["initial"]]
                return first * options["delay"] + self.sequences[self.fed[number]]
            case "feed":
                state = options["state"]
                limit = _ENDLESS if "endless" in options else self.steps[state].options["steps"]
                return operands[0][:limit] if self.sequences[state] else []
        done = self.sequences[number]
        fresh = zip(*(tokens[len(done) :] for tokens in operands), strict=False)
        return done + [FORMULAS[step.kind](np, *tokens) for tokens in fresh]


def windows(chunks, size, hop, padded=True):
    samples = [sample for chunk in chunks for sample in chunk]
    count = -(-len(samples) // hop) if padded else len(samples) // hop
    line = np.array([0] * (size - hop) + samples + [0] * size, np.float32)
    return [line[n * hop : n * hop + size] for n in range(count)]
