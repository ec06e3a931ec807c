"""What `generate` gives, against onnxruntime's loop and against the rules of sampling."""

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from tests.generation.decoders import ENCODED, WIDTH, decoder, greedy, prompt_of, random_weights
from tests.generation.programs import chat, graph_for, ids_of, llm, program_of
from tests.running import listed

PROMPTS = [prompt_of(37), prompt_of(1), prompt_of(32), prompt_of(33)]
HEARD = np.random.default_rng(1).standard_normal(ENCODED).astype(np.float32)


def test_greedy_ids_are_onnxruntimes(run):
    outputs = run(chat(), {"x": PROMPTS})
    assert ids_of(outputs) == [each for prompt in PROMPTS for each in greedy(prompt, 12)]
    assert listed(outputs)["last"] == ([False] * 11 + [True]) * len(PROMPTS)
    assert {(each.dtype.name, each.shape) for each in outputs["ids"]} == {("int64", ())}


def test_the_stop_id_is_given_and_remembered(backend):
    stop = greedy(PROMPTS[0], 4)[-1:]
    program = df.compile(graph_for(llm(), stop=stop, max_tokens=9, remember=True), backend)
    first = greedy(PROMPTS[0], 9, stop)
    second = greedy([*PROMPTS[0], *first, *PROMPTS[2]], 9, stop)
    assert first[-1:] == stop
    assert ids_of(program.run_static({"x": [PROMPTS[0], PROMPTS[2]]})) == first + second


def test_options_may_come_with_each_prompt():
    graph = df.Graph()
    kinds = {"x": ((None,), "int64"), "remember": ((), bool), "max_tokens": ((), "int64")}
    x, remember, most = (graph.input(name, *kind) for name, kind in kinds.items())
    graph.output("ids", flow.generate(llm(), x, remember=remember, max_tokens=most)[0])
    feeds = {"x": PROMPTS[:3], "remember": [True, False, True], "max_tokens": [2, 3, 4]}
    second = greedy(PROMPTS[1], 3)
    expected = greedy(PROMPTS[0], 2) + second + greedy(PROMPTS[1] + second + PROMPTS[2], 4)
    assert ids_of(df.compile(graph).run_static(feeds)) == expected


def test_a_constant_prompt_gets_one_reply(run):
    graph = df.Graph()
    graph.output("ids", flow.generate(llm(), np.array(PROMPTS[0]), max_tokens=5)[0])
    assert ids_of(run(df.compile(graph), {})) == greedy(PROMPTS[0], 5)


@pytest.mark.parametrize(("form", "backend"), [("plain", "native"), ("merged", "numpy")])
def test_a_file_with_no_cache_and_a_merged_one(form, backend):
    outputs = df.compile(graph_for(llm(form), max_tokens=4), backend).run_static({"x": PROMPTS[2:]})
    assert ids_of(outputs) == greedy(PROMPTS[2], 4) + greedy(PROMPTS[3], 4)


@pytest.mark.parametrize(("form", "backend"), [("merged", "native"), ("pair", "numpy")])
def test_an_encoders_output_is_projected_once_for_each_reply(form, backend, tmp_path):
    for name, part in ("decoder_model", "plain"), ("decoder_with_past_model", "cached"):
        (tmp_path / f"{name}.onnx").write_bytes(decoder(part, True).SerializeToString())
    model = llm(form, True) if form == "merged" else df.load_decoder(tmp_path / f"{name}.onnx")
    graph, clips = df.Graph(), [HEARD, -HEARD[:, :3]]
    heard = graph.input("heard", (1, None, WIDTH))
    ids, _ = flow.generate(model, [3, 1, 4], max_tokens=6, encoder_hidden_states=heard)
    graph.output("ids", ids)
    with df.compile(graph, backend).open_static_stream() as stream:
        made = [ids_of(stream.step({"heard": each})) for each in clips]
        firings = [each.firings for each in stream.statistics().nodes.values()]
    assert made == [greedy([3, 1, 4], 6, encoded=each) for each in clips]
    assert made[0] != made[1]
    assert firings.count(len(clips)) > 1  # beside the node that picks out the input


def test_any_function_has_its_state_reset(run, backend):
    """Neither state is on the way from a step's ids to its logits."""

    @df.operator(state=("steps",))
    class Steps:
        steps = 0

        def __call__(self, ids):
            self.steps += 1
            return self.steps

    def model(ids, positions, shift, size):
        total, count = flow.memorize(np.int64(0)), flow.memorize(np.int64(0))
        total.feed(total.previous + ids.sum())
        count.feed(count.previous + 1)
        chosen = total.previous + count.previous + positions[-1] + shift + Steps()(ids)
        return (chosen % size == np.arange(size)) * 1.0

    def expected(prompt, shift):
        total, sent, ids = 0, prompt, []
        for step in range(4):
            ids.append((total + step + len(prompt) + step - 1 + shift + step + 1) % 50)
            total, sent = total + sum(sent), ids[-1:]
        return ids

    graph = df.Graph()
    x, shift = graph.input("x", (None,), "int64"), graph.input("shift", (), "int64")
    graph.output("ids", flow.generate(model, x, max_tokens=4, shift=shift, size=50)[0])
    outputs = run(df.compile(graph, backend), {"x": [[1, 2], [7], [1, 2]], "shift": [0, 5, 0]})
    assert ids_of(outputs) == expected([1, 2], 0) + expected([7], 5) + expected([1, 2], 0)


def test_the_model_may_be_an_async_node(on):
    @df.operator
    async def model(ids, positions):
        await on.sleep(1)
        return np.eye(10)[(ids + 1) % 10]

    program = program_of(lambda x: flow.generate(model, x, stop=[7]))
    assert listed(on(lambda: on.run(program, {"x": [[4], [9, 5]]})))["y"] == [5, 6, 7, 6, 7]


def test_each_key_has_a_conversation_of_its_own(backend, run):
    def build(x):
        return flow.keyed(reply, x, key=x[0] % 2)[1:]

    def reply(x):
        return flow.generate(model, x, max_tokens=2, remember=True)[0]

    def model(ids, positions):
        return (positions[:, None] + 1 == np.arange(20)) * 1.0

    outputs = run(program_of(build, backend), {"x": [[0], [1, 1, 1], [2], [3]]})
    assert listed(outputs)["y"] == [1, 2, 3, 4, 4, 5, 6, 7]


LOGITS = np.log(np.array([0.05, 0.3, 0.1, 0.25, 0.1, 0.2, 1], np.float32))
LOGITS[-1] = -np.inf


def drawing(logits, count, **options):
    return program_of(lambda x: flow.generate(lambda *_: logits, x, **options, max_tokens=count))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [5, 30, 10, 25, 10, 20, 0]),
        ({"temperature": 0.5}, [25, 900, 100, 625, 100, 400, 0]),
        ({"temperature": 1, "top_k": 4}, [0, 30, 10, 25, 0, 20, 0]),
        ({"temperature": 1, "top_p": 0.7}, [0, 30, 0, 25, 0, 20, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 30, 0, 25, 0, 0, 0]),
        ({"temperature": 1e-30, "top_k": 99}, [0, 1, 0, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_frequencies_fit_the_options(options, weights):
    count, chances = 1200, np.divide(weights, sum(weights))
    found = np.bincount(
        drawing(LOGITS, count, **options).run_static({"x": [[0]]})["y"], minlength=7
    )
    assert (abs(found - count * chances) <= 4 * np.sqrt(count * chances * (1 - chances))).all()


def test_a_wide_nucleus_ends_where_it_should():
    logits = np.linspace(0, 0.01, 1000)
    ids = drawing(logits, 300, temperature=1, top_p=0.6).run_static({"x": [[0]]})["y"]
    assert 400 <= min(ids) < 420


def test_draws_follow_the_seed_and_not_the_pieces():
    def made(program, seed):
        feeds = {"x": [PROMPTS[0]] * 2}
        return ids_of(program.run_static(feeds, parameters={"temperature": 1.0}, seed=seed))

    ids = made(chat(), 7)
    assert ids == made(chat(piece_size=5), 7) == made(chat("numpy"), 7) != made(chat(), 8)
    assert ids[:12] != ids[12:]


def test_pieces_shrink_as_the_positions_grow():
    pieces = []

    @df.operator
    def model(ids, positions):
        pieces.append(positions)
        return np.ones(2)

    program_of(lambda x: flow.generate(model, x, max_tokens=1)).run_static({"x": [[0] * 3000]})
    sizes = list(map(len, pieces[:-1]))
    assert np.concatenate(pieces).tolist() == list(range(3000))
    assert (sizes[0], sizes[-1], sizes) == (32, 4, sorted(sizes, reverse=True))


def test_weights_may_be_narrowed():
    def made(file, **options):
        graph = graph_for(df.load_decoder(file, **options), max_tokens=8)
        return ids_of(df.compile(graph, "numpy").run_static({"x": PROMPTS[1:2]}))

    weights = random_weights()
    weights["head"] = 1 + weights["head"] * 1e-4  # float16 cannot tell these apart
    assert set(made(decoder(weights=weights), weights="float16")) == {0}
    assert set(made(decoder(weights=weights))) != {0}
    with pytest.raises(df.GraphError, match=r'load_decoder .* takes "int8" or "float16"'):
        df.load_decoder(decoder(), weights="int4")


def test_a_saved_graph_generates(tmp_path):
    df.save(graph_for(llm(), max_tokens=5, temperature=[0.0]), tmp_path / "graph.onnx")
    program = df.compile(df.load(tmp_path / "graph.onnx"), "numpy")
    assert ids_of(program.run_static({"x": PROMPTS[1:3]}))[5:] == greedy(PROMPTS[2], 5)
