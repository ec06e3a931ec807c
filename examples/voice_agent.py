"""A voice agent as one graph, which the caller can talk over: make agent

    audio -> Silero -> utterances -> Whisper -> turns -> SmolLM2 -> sentences -> Piper -> speech
                            |                   ^   |       ^
                            +-- speech events --+   +-------+ interrupt

It needs the `models` extra. docs/voice-agent.md says how to call it, and how to replay a call.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer
from tokenizers import CompiledTokenizer, Tokenizer

import dataflow as df
from dataflow import flow, ops, signal
from examples import pretrained, transcribe

RATE = 16_000
WINDOW, HOP = 576, 512
END_OF_TURN, PADDING = 0.5, 0.2  # seconds of silence, and of audio kept around the speech
INSTRUCTIONS = "You are a friendly voice assistant. Answer in one or two short sentences."
LONGEST_TURN, LONGEST_REPLY = 256, 80  # ids
CONTEXT = 2048  # positions, which bounds a caller's KV cache
SENTENCE_END = r"[.!?][\"')]*$|\n"
BEFORE_A_POINT = r"(\d|\b([A-Z]|Mrs?|Ms|Dr|St))$"  # as in 3.14, J. Smith and Mrs. Allen

IDS = {"shape": (None,), "dtype": "int64"}
FLAG = {"shape": (), "dtype": "bool"}


@attrs.frozen
class Models:
    transcriber: Callable[[df.Value], tuple[df.Value, df.Value]]
    """From an utterance's samples to the ids of its words, and which is the last."""
    transcript_tokenizer: CompiledTokenizer
    chat: Callable[..., df.Value]
    """A decoder that takes ChatML."""
    chat_tokenizer: CompiledTokenizer
    voice: Callable[..., Any]
    voice_config: Mapping[str, Any]

    @classmethod
    def download(cls) -> "Models":
        chat, (voice, voice_config) = pretrained.smollm2(), pretrained.piper()
        return cls(
            transcribe.whisper,
            Tokenizer.from_file(transcribe.fetch("tokenizer.json")).compile(),
            df.load_decoder(chat / "model.onnx"),
            Tokenizer.from_file(str(chat / "tokenizer.json")).compile(),
            df.load_onnx(voice),
            json.loads(voice_config.read_bytes()),
        )


@df.operator(shape=(None,), dtype="float32")
def samples_of(utterance: signal.Segment) -> Any:
    return utterance.samples


@df.operator
def words_of(ids: Any, tokenizer: CompiledTokenizer) -> str:
    """Whisper tells of noises in brackets, as in "(coughs)". Those are no words."""
    words = " ".join(re.sub(r"\[.*?\]|\(.*?\)", " ", tokenizer.decode(ids)).split())
    return words if any(map(str.isalnum, words)) else ""


@df.operator
def unless_empty(text: str) -> Any:
    return text or df.NOTHING


class ChatMl:
    """The ids of the chat model's prompts."""

    def __init__(self, tokenizer: CompiledTokenizer) -> None:
        self._tokenizer = tokenizer
        special = tokenizer.encode("<|im_start|><|im_end|>", add_special_tokens=False)
        self.start, self.end = special.ids

    def encode(self, text: str) -> list[int]:
        """No text can close a message or open one."""
        encoding = self._tokenizer.encode(
            text, add_special_tokens=False, encode_special_tokens=True
        )
        return list(encoding.ids)

    def prompt(self, said: list[int], *, is_first: bool) -> list[int]:
        """It closes the message before it, since an interrupt may have left that open."""
        system = [self.start, *self.encode(f"system\n{INSTRUCTIONS}")] if is_first else []
        between = [self.end, *self.encode("\n"), self.start]
        user, assistant = self.encode("user\n"), self.encode("assistant\n")
        return [*system, *between, *user, *said, *between, *assistant]


@df.operator(
    outputs={"prompt": IDS, "remember": FLAG, "interrupt": FLAG},
    state=("said", "untranscribed", "positions"),
)
class Turns:
    """Decides when the caller's turn is over: once all that they began to say has its words.

    So a caller who goes on after a pause, while Whisper is at work, gets one answer to all of it.
    """

    def __init__(self, chat: ChatMl, most_positions: int) -> None:
        self.chat, self.most_positions = chat, most_positions
        self.said: list[int] = []
        self.untranscribed = 0
        self.positions = 0  # the most that the chat model's cache can hold by now

    def __call__(self, heard: signal.SpeechEvent | str) -> Iterator[tuple[Any, Any, Any]]:
        if isinstance(heard, str):
            self.untranscribed -= 1
            if heard:
                self.said += self.chat.encode(f" {heard}" if self.said else heard)
                del self.said[:-LONGEST_TURN]
            if self.said and not self.untranscribed:
                yield *self._ask(), df.NOTHING
        elif heard.speaking:
            self.untranscribed += 1
            yield df.NOTHING, df.NOTHING, True

    def _ask(self) -> tuple[list[int], bool]:
        """A conversation that could outgrow the context starts afresh."""
        said, self.said = self.said, []
        prompt = self.chat.prompt(said, is_first=False)
        remember = 0 < self.positions <= self.most_positions - len(prompt) - LONGEST_REPLY
        if not remember:
            prompt, self.positions = self.chat.prompt(said, is_first=True), 0
        self.positions += len(prompt) + LONGEST_REPLY
        return prompt, remember


def ids_matching(pattern: str, tokenizer: CompiledTokenizer) -> Any:
    """A table with a bool for each id."""
    texts = (tokenizer.decode([each]) for each in range(tokenizer.get_vocab_size()))
    return np.array([re.search(pattern, text) is not None for text in texts])


@df.meta_operator
def sentences(ids: df.Value, last: df.Value, tokenizer: CompiledTokenizer) -> df.Value:
    """The ids of each sentence. Its state is in built-in nodes, which an interrupt resets."""
    goes_on = flow.memorize(False)
    goes_on.feed(ops.take(ids_matching(BEFORE_A_POINT, tokenizer), ids))
    is_stop = ops.take(ids_matching(SENTENCE_END, tokenizer), ids)
    is_inner_point = ops.equal(ids, tokenizer.token_to_id(".")) & goes_on.previous
    return flow.collect(ids, until=last | (is_stop & ~is_inner_point))


@df.operator
def text_of(ids: Any, tokenizer: CompiledTokenizer) -> Any:
    return tokenizer.decode(ids).strip() or df.NOTHING


@functools.cache
def espeak() -> EspeakPhonemizer:
    """The library's state is global, and starting it a second time corrupts that."""
    return EspeakPhonemizer()


@df.operator(
    outputs={"ids": {"shape": (1, None), "dtype": "int64"}, "count": {**IDS, "shape": (1,)}}
)
def phonemes_of(text: str, config: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """eSpeak refuses a NUL. It would keep the end of ".." for the next caller, but for a space."""
    plain = "".join(each if each.isprintable() else " " for each in text) + " "
    for phonemes in filter(None, espeak().phonemize(config["espeak"]["voice"], plain)):
        ids = phonemes_to_ids(phonemes, config["phoneme_id_map"])
        yield [ids], [len(ids)]


def build_graph(models: Models | None = None, context: int = CONTEXT) -> df.Graph:
    models = models or Models.download()
    graph = df.Graph("voice agent")
    audio = graph.input("audio", shape=(None,), dtype="float32", sample_rate=RATE)

    silero = df.load_onnx(pretrained.silero(), state="auto", constants={"sr": RATE})
    score = silero(signal.frame(audio, WINDOW, HOP)[None], name="silero")
    events, utterances = signal.speech_segments(
        audio,
        score,
        RATE,
        threshold=graph.parameter("threshold", 0.5),
        min_silence=END_OF_TURN,
        padding=PADDING,
        name="utterances",
    )
    ids, last = models.transcriber(samples_of(utterances))
    words = words_of(flow.collect(ids, until=last), models.transcript_tokenizer)
    graph.output("caller", unless_empty(words))

    chat = ChatMl(models.chat_tokenizer)
    turns: Any = Turns(chat, context)  # type checkers ignore what a decorator makes of a class
    prompt, remember, talks_over = turns(flow.merge(events, words), name="turns")
    ids, last = flow.generate(
        models.chat,
        prompt,
        stop=[chat.end],
        max_tokens=LONGEST_REPLY,
        temperature=graph.parameter("temperature", 0.2),
        top_k=40,
        remember=remember,
        piece_size=64,  # most turns are prefilled in one step
        name="reply",
    )
    flow.interrupt("reply", when=talks_over)
    text = text_of(sentences(ids, last, models.chat_tokenizer), models.chat_tokenizer)
    graph.output("agent", text)

    config = models.voice_config
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    phonemes, count = phonemes_of(text, config)
    speech = models.voice(
        phonemes, count, graph.parameter("scales", np.array(scales, np.float32)), name="piper"
    )
    graph.output("speech", speech.reshape(-1), sample_rate=config["audio"]["sample_rate"])
    return graph
