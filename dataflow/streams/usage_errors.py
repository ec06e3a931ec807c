"""What a stream or supervisor says when it is used wrongly, wherever it runs."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral

from dataflow.errors import UndeliveredError, UsageError, choices


def check_seed(seed: object) -> int | None:
    if seed is None:
        return None
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        raise UsageError(f"a seed must be a whole number from 0 to 2**64 - 1, got {seed!r:.60}")
    return int(seed)


def check_count(name: str, count: object) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise UsageError(f"{name}= must be a whole number from 1 up, got {count!r}")


def closed(action: str) -> UsageError:
    return UsageError(
        f"cannot {action}: the stream is closed; use it inside its `with` block, or open another"
    )


def other_thread(action: str) -> UsageError:
    return UsageError(
        f"cannot {action} from this thread: a supervisor and its streams belong to their event "
        "loop; call through trio.from_thread or loop.call_soon_threadsafe"
    )


def in_use(action: str) -> UsageError:
    return UsageError(
        f"cannot {action}: another call is working this static stream; "
        "open a stream for each thread, and step none from inside its own nodes"
    )


def undelivered(count: int, sinks: Iterable[str], grace: float | None) -> UndeliveredError:
    names = ", ".join(map(repr, sinks))
    why = (
        "its supervisor was left by an error; close streams before their supervisor"
        if grace is None
        else f"they made no progress for {grace:g} s; give them a timeout=, or raise grace="
    )
    return UndeliveredError(
        f"the stream was closed with {count} token(s) not delivered to its sinks ({names}): {why}",
        count,
    )


def no_checkpoint() -> UsageError:
    return UsageError(
        "cannot write a checkpoint: the stream has none; open it with checkpoint=path"
    )


def input_ended(name: str) -> UsageError:
    return UsageError(
        f"cannot send to input {name!r}: it has ended; "
        "send everything before `end` or `finish`, or open another stream"
    )


def unknown_output(graph: str, output: str, outputs: Iterable[str]) -> UsageError:
    return UsageError(f"graph {graph!r} has no output {output!r}; {choices(output, outputs)}")


def already_collecting(action: str) -> UsageError:
    return UsageError(
        f"cannot {action}: another task is in `step` or `finish` on this stream; "
        "open a stream for each task, or use `send` and `async for`"
    )


def finish_beside_a_reader() -> UsageError:
    return UsageError(
        "cannot finish: another task is reading this stream, and `finish` would take its "
        "output; call `end`, and let that task read to the end"
    )


def step_and_iteration() -> UsageError:
    return UsageError(
        "`step` and iteration both take this stream's output, so they cannot be mixed; "
        "use `step` and `finish`, or else `send` and `end` with `async for`"
    )
