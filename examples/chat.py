"""Chat with SmolLM2 in the terminal: python -m examples.chat

Ctrl-C cuts an answer short, and Ctrl-D ends the chat. It needs the `models` extra, and downloads
270 MB on its first run.
"""

import contextlib
import signal
import sys
from collections.abc import Callable

import trio
from tokenizers import CompiledTokenizer, Tokenizer

import dataflow as df
from dataflow import flow
from examples import pretrained

START, END = 1, 2  # the ids of <|im_start|> and <|im_end|>
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
LONGEST_ANSWER = 256


def build_graph(llm: Callable[..., df.Value]) -> df.Graph:
    graph = df.Graph("chat")
    ids, last = flow.generate(
        llm,
        graph.input("prompt", shape=(None,), dtype="int64"),
        stop=[END],
        max_tokens=LONGEST_ANSWER,
        temperature=graph.parameter("temperature", 0.2),
        top_p=0.9,
        remember=True,
        name="llm",
    )
    graph.output("ids", ids)
    graph.output("last", last)
    return graph


class Chat:
    """The stream keeps the conversation, so each prompt has only what is new."""

    def __init__(self, stream: df.Stream, tokenizer: CompiledTokenizer, context: int) -> None:
        self._stream, self._tokenizer, self._context = stream, tokenizer, context
        self._ids, self._last = stream.read("ids"), stream.read("last")
        self._room, self._lead = 0, list[int]()

    def _plain(self, text: str) -> list[int]:
        """What a user types is never a special token."""
        return self._tokenizer.encode(text, encode_special_tokens=True).ids

    def _turn(self, role: str, text: str) -> list[int]:
        return [START, *self._plain(f"{role}\n{text}"), END, *self._plain("\n")]

    async def answer(self, question: str) -> None:
        asked = [*self._turn("user", question), START, *self._plain("assistant\n")]
        if len(self._lead) + len(asked) + LONGEST_ANSWER > self._room:
            self._stream.reset()
            self._room, self._lead = self._context, self._turn("system", SYSTEM)
        prompt, self._lead = self._lead + asked, [END, *self._plain("\n")]
        await self._stream.send({"prompt": prompt})
        self._room -= len(prompt) + LONGEST_ANSWER
        text = self._tokenizer.decode_stream(skip_special_tokens=True)
        async for token in self._ids:
            print(text.step(int(token)) or "", end="", flush=True)
            if await anext(self._last):
                self._lead = self._lead[1:] if token == END else self._lead
                break

    async def answer_until_ctrl_c(self, question: str) -> None:
        with trio.open_signal_receiver(signal.SIGINT) as presses:
            async with trio.open_nursery() as nursery:

                async def cut_short() -> None:
                    await anext(presses)
                    self._stream.interrupt("llm")
                    nursery.cancel_scope.cancel()

                nursery.start_soon(cut_short)
                await self.answer(question)
                nursery.cancel_scope.cancel()
        print()


async def main() -> None:
    folder = pretrained.smollm2()
    llm = df.load_decoder(folder / "model.onnx")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    program = df.compile(build_graph(llm))
    async with df.open_supervisor(program) as supervisor, supervisor.open_stream() as stream:
        chat = Chat(stream, tokenizer, llm.context or sys.maxsize)
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:  # nothing else runs between answers, so `input` may hold the loop
                if question := input("> ").strip():
                    await chat.answer_until_ctrl_c(question)
        print()


if __name__ == "__main__":
    try:
        trio.run(main)
    except (OSError, df.DataflowError) as error:
        sys.exit(str(error))
