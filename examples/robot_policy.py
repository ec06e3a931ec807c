"""Run a legged robot's recurrent policy on a log: 60 observations in, 16 actions out, at 50 Hz.

    python examples/robot_policy.py policy_force_new.onnx log.csv > actions.csv

The log has a header, and then the columns `episode`, `time` and the observations. Each episode is a
stream, so it starts from a fresh state. The command does the same, for a CSV in any dialect:

    dataflow run policy_force_new.onnx log.csv --state auto --group-by episode --keep time \\
        -o actions.csv

The model is in github.com/leggedrobotics/sru-robot-deployment.
"""

import argparse
import csv
import itertools
import sys
from pathlib import Path

import numpy as np

import dataflow as df

OBSERVATIONS, ACTIONS = 60, 16


def policy(path: str = "policy_force_new.onnx") -> df.Graph:
    model = df.load_onnx(path, state="auto")
    graph = df.Graph("policy")
    graph.output("actions", model(graph.input("observations", (OBSERVATIONS,))[None])[0])
    return graph


def act(program: df.Program, log: Path) -> None:
    print("episode", "time", *(f"actions[{n}]" for n in range(ACTIONS)), sep=",")
    with log.open(newline="", encoding="utf-8-sig") as file:
        rows = filter(None, itertools.islice(csv.reader(file), 1, None))
        for episode, steps in itertools.groupby(rows, key=lambda row: int(row[0])):
            with program.open_static_stream() as stream:
                for _, time, *observations in steps:
                    out = stream.step({"observations": np.array(observations, np.float32)})
                    print(episode, float(time), *out["actions"][0], sep=",")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print a policy's actions for a log.")
    parser.add_argument("model")
    parser.add_argument("log", type=Path)
    given = parser.parse_args()
    try:
        act(df.compile(policy(given.model)), given.log)
    except (df.DataflowError, OSError, ValueError) as error:
        sys.exit(f"{given.log}: {error}")
