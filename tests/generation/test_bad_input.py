import json

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from tests.generation.decoders import VOCABULARY, decoder, greedy, prompt_of
from tests.generation.programs import graph_for, ids_of, llm, program_of

PROMPT = prompt_of(20)


@pytest.fixture(scope="module")
def limited():
    def model(ids, positions, bias):
        return llm(context=40)(ids, positions) + bias

    options = {"max_tokens": [6], "temperature": [0.0], "top_k": [5], "top_p": [1.0], "bias": [0.0]}
    return df.compile(graph_for(model, **options))


@pytest.mark.parametrize(
    ("prompt", "parameters", "message", "given"),
    [
        ([], {}, "the prompt is empty", 0),
        ([1, VOCABULARY], {}, "id 61 at place 1 .* outside the vocabulary, .* from 0 to 60", 0),
        ([-1], {}, "id -1 at place 0", 0),
        (prompt_of(41), {}, "the context is full: the model holds 40 positions, and 41", 0),
        (prompt_of(38), {}, "the context is full", 3),
        (PROMPT, {"max_tokens": 0}, "max_tokens= to be an integer from 1 up, got 0", 0),
        (PROMPT, {"temperature": -1.0}, "temperature= to be a finite number from 0 up", 0),
        (PROMPT, {"temperature": np.nan}, "temperature=.* got nan", 0),
        (PROMPT, {"top_k": 0}, "top_k= to be an integer from 1 up", 0),
        (PROMPT, {"top_p": 1.5}, "top_p= to be a number above 0, and at most 1, got 1.5", 0),
        (PROMPT, {"bias": np.nan}, "the logit of id 0 is NaN", 0),
        (PROMPT, {"bias": np.inf, "temperature": 1.0}, r"the logit of id 0 is \+inf", 0),
        (PROMPT, {"bias": -np.inf}, "every logit is -inf", 0),
    ],
)
def test_it_fails_its_own_stream_alone(on_trio, limited, prompt, parameters, message, given):
    on = on_trio

    async def main():
        async with on.open_supervisor(limited) as supervisor:

            async def good():
                async with supervisor.open_stream() as stream:
                    assert ids_of(await stream.step({"x": PROMPT})) == greedy(PROMPT, 6)

            async def bad():
                with pytest.raises(df.NodeError, match=message) as caught:
                    async with supervisor.open_stream(parameters=parameters) as stream:
                        await stream.step({"x": prompt})
                assert caught.value.node.startswith("llm/")
                assert len(caught.value.outputs["ids"]) == given

            await on.gather(good, bad, good)

    on(main)


def flat(ids, positions):
    return ids[:, None] * np.ones(8)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: flow.generate(flat, x), "would never end; give stop=, max_tokens="),
        (lambda x: flow.generate("model.onnx", x, stop=2), "load a file with df.load_decoder"),
        (lambda x: flow.generate(flat, "Hello", stop=2), "got 'Hello'; tokenise it first"),
        (lambda x: flow.generate(flat, [], stop=2), "the prompt is empty"),
        (lambda x: flow.generate(flat, [8], stop=2), "outside the vocabulary"),
        (lambda x: flow.generate(flat, x[None], stop=2), "expected prompts of 1-d integer ids"),
        (lambda x: flow.generate(flat, x, stop=["</s>"]), "expected stop= to be 1-d integer ids"),
        (lambda x: flow.generate(flat, x, max_tokens=2.5), "max_tokens= to be an integer"),
        (lambda x: flow.generate(flat, x, stop=2, top_p=0), "top_p= to be a number above 0"),
        (lambda x: flow.generate(flat, x, stop=2, remember=1), "True or False, got 1"),
        (lambda x: flow.generate(flat, x, stop=2, temprature=1), "temprature"),
        (lambda x: flow.generate(llm(), x, stop=2, temprature=1), "no input 'temprature'"),
        (lambda x: flow.generate(llm("merged", True), x, stop=2), "as encoder_hidden_states="),
        (lambda x: flow.generate(lambda *both: both, x, stop=2), "one value of logits"),
        (lambda x: flow.generate(lambda *_: flat(x, x), x, stop=2), "reads .* from outside"),
    ],
)
def test_what_is_wrong_already_is_refused_as_the_graph_is_built(build, message):
    with pytest.raises(df.GraphError, match=message):
        program_of(build)


def test_a_state_that_starts_from_a_further_input():
    def wrong(ids, positions, start):
        state = flow.memorize(start)
        return (state.feed(state.previous + 1) == np.arange(9)) * 1.0

    def remedied(ids, positions, start):
        state = flow.memorize(np.int64(0))
        previous = ops.where(positions[0] == 0, start, state.previous)
        return (state.feed(previous + 1) == np.arange(9)) * 1.0

    with pytest.raises(df.GraphError, match=r"positions\[0\] == 0"):
        program_of(lambda x: flow.generate(wrong, x, max_tokens=2, start=x[0]))
    program = program_of(lambda x: flow.generate(remedied, x, max_tokens=2, start=x[0]))
    assert program.run_static({"x": [[1], [5]]})["y"] == [2, 3, 6, 7]


def test_an_unknown_file_is_refused_with_its_ports_and_can_be_wired_by_hand():
    file = decoder()
    file.graph.input[0].name = "tokens"
    for node in file.graph.node:
        node.input[:] = ["tokens" if name == "input_ids" else name for name in node.input]
    with pytest.raises(
        df.GraphError, match=r"no input 'input_ids'.*\['tokens', .*'logits'.*by hand"
    ):
        df.load_decoder(file)

    def model(ids, positions):
        mask = flow.memorize(np.zeros(0, np.int64), shape=(None,))
        mask.feed(ones := ops.concatenate([mask.previous, ids * 0 + 1]))
        return df.load_onnx(file, state="auto")(ids[None], ones[None], positions[None])

    program = program_of(lambda x: flow.generate(model, x, max_tokens=3))
    assert program.run_static({"x": [PROMPT] * 2})["y"] == greedy(PROMPT, 3) * 2


def test_half_of_a_pair_is_refused():
    with pytest.raises(df.GraphError, match="cannot make it; load the merged file"):
        df.load_decoder(decoder("cached", crossed=True))


def test_the_context_is_read_from_the_configuration(tmp_path):
    (path := tmp_path / "onnx" / "model.onnx").parent.mkdir()
    path.write_bytes(decoder().SerializeToString())
    assert df.load_decoder(path).context is None
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 99}))
    assert (df.load_decoder(path).context, df.load_decoder(path, context=7).context) == (99, 7)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(df.GraphError, match=r"config\.json cannot be read"):
        df.load_decoder(path)
