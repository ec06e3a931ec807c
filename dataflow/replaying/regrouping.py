"""Whether a program's regions can go through the states that a recorded stream did.

A region's nodes all move in step. If they were apart when they were recorded, a control event may
have come while a token lay between two of them, and only the unfused program can be there again.
"""

from __future__ import annotations

from pathlib import Path

from dataflow.compiler.plan import Plan
from dataflow.graph.node import nested_nodes
from dataflow.recording.header import Header
from dataflow.recording.reader import Recording
from dataflow.replaying.follower import tracks_of
from dataflow.replaying.matching import Matching


def is_regrouped(plan: Plan, header: Header, *, is_same_program: bool) -> bool:
    """Whether the compiler, and no change to the graph, has grouped the nodes otherwise."""
    if header.backend != plan.backend.name:
        return True
    then = {frozenset(track.nodes) for track in header.tracks}
    return is_same_program and then != {frozenset(spec.nodes) for spec in plan.wiring.actors}


def splits_a_region(path: Path, plan: Plan, matching: Matching) -> bool:
    """It reads the whole file, if a region has nodes of several tracks."""
    with Recording(path) as recording, recording.checking():
        header = recording.header
        regions = [
            tracks_of((node.path for node in nested_nodes(unit.nodes)), header, matching)
            for unit in plan.units
            if unit.node is None
        ]
        if not (regions := [tracks for tracks in regions if len(tracks) > 1]):
            return False
        moves = [track.firings for track in header.tracks]

        def are_apart(marks: list[int] | list[bool]) -> bool:
            return any(len({marks[number] for number in tracks}) > 1 for tracks in regions)

        if are_apart(moves):
            return True
        for event in (event for events in recording for event in events):
            if event.kind == "fire":
                moves[event.fields[0]] += event.fields[3]
            elif event.kind in ("set", "reset", "interrupt") and are_apart(moves):
                return True
            elif event.kind == "interrupt":
                reached = [not event.fields[1].keys().isdisjoint(t.nodes) for t in header.tracks]
                if are_apart(reached):
                    return True
    return False
