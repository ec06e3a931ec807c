"""An agent's loop beside LangGraph's: ten rounds of a model and a tool, which answer at once."""

from __future__ import annotations

import asyncio
import operator
import tempfile
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph

import dataflow as df
from benchmarks.measure import Stopwatch, race, report
from dataflow import aio, flow

AGENTS, ROUNDS = 100, 10
Message: TypeAlias = dict[str, str]


async def call_model(history: list[Message]) -> Message:
    return {"role": "assistant", "content": f"look up item {len(history)}"}


async def call_tool(request: Message) -> Message:
    return {"role": "tool", "content": f"result of: {request['content']}"}


def is_unfinished(history: list[Message]) -> bool:
    return len(history) <= 2 * ROUNDS


def question(number: int) -> list[Message]:
    return [{"role": "user", "content": f"question {number}"}]


def lengths(histories: list[list[Message]]) -> list[int]:
    return [len(message["content"]) for history in histories for message in history]


def our_agent() -> df.Program:
    @df.operator
    async def act(history: list[Message], request: Message) -> list[Message]:
        return [*history, request, await call_tool(request)]

    think, graph = df.operator(call_model), df.Graph()
    (history,) = flow.while_loop(
        df.operator(is_unfinished),
        lambda history: act(history, think(history)),
        graph.input("history", dtype=object),
    )
    graph.output("history", history)
    return df.compile(graph)


async def run_ours(program: df.Program, watch: Stopwatch, folder: Path | None) -> list[int]:
    async def one(number: int) -> list[Message]:
        record = folder and folder / f"{number}.mcap"
        async with supervisor.open_stream(record=record) as stream:
            history: list[Message] = (await stream.step({"history": question(number)}))["history"][
                0
            ]
        return history

    async with aio.open_supervisor(program) as supervisor:
        with watch:
            return lengths(await asyncio.gather(*map(one, range(AGENTS))))


class State(TypedDict):
    history: Annotated[list[Message], operator.add]


def their_agent() -> Any:
    """Its router is async too, since LangGraph would send a plain one to a thread."""

    async def think(state: State) -> State:
        return {"history": [await call_model(state["history"])]}

    async def act(state: State) -> State:
        return {"history": [await call_tool(state["history"][-1])]}

    async def choose(state: State) -> str:
        return "think" if is_unfinished(state["history"]) else str(END)

    builder = StateGraph(State).add_node(think).add_node(act).add_edge("think", "act")
    return builder.add_edge(START, "think").add_conditional_edges("act", choose)


async def run_theirs(agent: Any, watch: Stopwatch) -> list[int]:
    async def one(number: int) -> list[Message]:
        config = {"configurable": {"thread_id": str(number)}, "recursion_limit": 100}
        state: State = await agent.ainvoke({"history": question(number)}, config)
        return state["history"]

    with watch:
        return lengths(await asyncio.gather(*map(one, range(AGENTS))))


def plain() -> None:
    program, agent = our_agent(), their_agent().compile()
    found = race(
        lambda watch: asyncio.run(run_ours(program, watch, None)),
        {"LangGraph": lambda watch: asyncio.run(run_theirs(agent, watch))},
        rounds=7,
    )
    report(f"an agent's {ROUNDS} rounds, {AGENTS} at once", found, AGENTS)


def recorded() -> None:
    program, builder = our_agent(), their_agent()

    def ours(watch: Stopwatch) -> list[int]:
        with tempfile.TemporaryDirectory() as folder:
            return asyncio.run(run_ours(program, watch, Path(folder)))

    async def checkpointed(watch: Stopwatch) -> list[int]:
        with tempfile.TemporaryDirectory() as folder:
            async with AsyncSqliteSaver.from_conn_string(f"{folder}/agents.db") as saver:
                await saver.setup()
                return await run_theirs(builder.compile(checkpointer=saver), watch)

    peers = {"LangGraph with SQLite": lambda watch: asyncio.run(checkpointed(watch))}
    report("the same, recorded", race(ours, peers, rounds=5), AGENTS)
