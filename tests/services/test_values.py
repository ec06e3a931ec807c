"""Plain data is a value: nobody sees another's change, and anything else passes as it is."""

import collections
import copy
import dataclasses
import datetime
import decimal
import pickle
import random
import threading
import types

import attrs
import numpy as np
import pydantic
import pytest

import dataflow as df
from dataflow import flow
from dataflow.actors.values import seal, unshare
from tests.running import objects


@dataclasses.dataclass
class Box:
    items: list
    price: object = decimal.Decimal(1)
    note: object = None


@attrs.frozen
class Slotted:
    items: list


class Model(pydantic.BaseModel):
    items: list
    day: datetime.date = datetime.date(2020, 1, 1)


class Bag(dict):
    pass


Pair = collections.namedtuple("Pair", "items more")
HOLDERS = {
    "list": (lambda items: items, lambda token: token),
    "dict": (lambda items: {"k": {"k": items}}, lambda token: token["k"]["k"]),
    "tuple": (lambda items: ("k", items), lambda token: token[1]),
    "deque": (lambda items: collections.deque([items], 3), lambda token: token[0]),
    "defaultdict": (lambda items: collections.defaultdict(list, k=items), lambda t: t["k"]),
    "subclass": (lambda items: Bag(k=items), lambda token: token["k"]),
    "namedtuple": (lambda items: Pair(items, "k"), lambda token: token.items),
    "dataclass": (Box, lambda token: token.items),
    "attrs": (Slotted, lambda token: token.items),
    "pydantic": (lambda items: Model.model_construct(items=items), lambda token: token.items),
    "namespace": (lambda items: types.SimpleNamespace(items=items), lambda token: token.items),
}
holders = pytest.mark.parametrize(("hold", "inside"), HOLDERS.values(), ids=HOLDERS)


def appenders(inside):
    """Each kind of node, adding its name to the token and giving what it then holds."""

    def plain(token):
        inside(token).append("plain")
        return list(inside(token))

    async def waiting(token):
        inside(token).append("async")
        return list(inside(token))

    async def streaming(tokens):
        async for token in tokens:
            inside(token).append("streaming")
            yield list(inside(token))

    return {
        "plain": df.operator(plain),
        "async": df.operator(waiting),
        "streaming": df.operator(streaming, streaming=True),
    }


@holders
def test_no_reader_sees_anothers_change(hold, inside, run):
    nodes = appenders(inside)
    program = objects(lambda x: {"x": x, **{name: node(x) for name, node in nodes.items()}})
    sent = hold(["sent"])
    out = run(program, {"x": [sent]})
    assert [out[name] for name in nodes] == [[["sent", name]] for name in nodes]
    assert inside(sent) == inside(out["x"][0]) == ["sent"]
    assert type(out["x"][0]) is type(sent)


@holders
def test_a_giver_may_go_on_changing_what_it_gave(hold, inside):
    @df.operator
    def frames(count):
        token = hold([np.zeros(2)])
        for number in range(count):
            inside(token)[0].setflags(write=True)
            inside(token)[0][:] = number
            inside(token)[0].setflags(write=False)
            inside(token).append(number)
            yield token

    out = objects(frames).run_static({"x": [3]})["y"]
    assert [(inside(t)[0][0], len(inside(t))) for t in out] == [(0, 2), (1, 3), (2, 4)]


@holders
@pytest.mark.parametrize("way", ["memorize", "default", "set", "constant"])
def test_each_stream_starts_from_its_own_copy(hold, inside, way):
    @df.operator
    def remember(history, word):
        inside(history).append(word)
        return history

    graph, start = df.Graph(), hold(["start"])
    word = graph.input("x", dtype=object)
    if way == "memorize":
        memory = flow.memorize(start)
        graph.output("y", memory.feed(remember(memory.previous, word)))
    elif way == "constant":
        graph.output("y", remember(graph.constant(start), word))
    else:
        graph.output("y", remember(graph.parameter("history", start), word))
    program = df.compile(graph)
    options = {"parameters": {"history": hold(["start"])}} if way == "set" else {}
    inside(start).append("later")
    for name in "ab":
        (history,) = program.run_static({"x": [name]}, **options)["y"]
        assert inside(history) == ["start", name]


def test_the_owner_may_change_an_output_that_a_loop_still_holds():
    def build(x):
        memory = flow.memorize([])
        return memory.feed(df.operator(lambda items, item: items + [item])(memory.previous, x))  # noqa: RUF005

    with objects(build).open_static_stream() as stream:
        stream.step({"x": 1})["y"][0].clear()
        assert stream.step({"x": 2}) == {"y": [[1, 2]]}
        stream.reset()
        assert stream.step({"x": 3}) == {"y": [[3]]}


@pytest.mark.parametrize(
    "steer",
    [lambda x: flow.repeat(x, 2), lambda x: flow.pop(flow.window(flow.repeat(x, 2), 2))],
)
def test_a_token_that_comes_twice_is_fresh_each_time(steer):
    program = objects(lambda x: appenders(lambda token: token)["plain"](steer(x)))
    assert program.run_static({"x": [["a"]]})["y"] == [["a", "plain"]] * 2


def test_a_body_changes_nothing_outside_it(backend):
    add = appenders(lambda token: token)["plain"]
    graph = df.Graph()
    x = graph.input("x", dtype=object)
    graph.output("y", flow.cond(graph.input("c", (), "bool"), add, add, x))
    graph.output("x", x)
    out = df.compile(graph, backend).run_static({"x": [["a"]], "c": [True]})
    assert out == {"y": [["a", "plain"]], "x": [["a"]]}


def test_each_attempt_and_the_fallback_get_the_token_as_it_came(run):
    seen = []

    @df.operator(retries=1, backoff=0, fallback=lambda error, message: message)
    def spoil(message):
        seen.append(message.pop("text"))
        raise ConnectionError

    assert run(objects(spoil), {"x": [{"text": "hi"}]}) == {"y": [{"text": "hi"}]}
    assert seen == ["hi", "hi"]


def test_arguments_settings_and_context_are_shared_on_purpose():
    log = []

    @df.operator(state=())
    class Logger:
        def __init__(self, setting):
            self.setting = setting

        def __call__(self, x, argument, *, context):
            for shared in (self.setting, argument, context):
                shared.append(x)

    program = objects(lambda x: Logger(log)(x, log))
    program.run_static({"x": [1]}, context=log)
    assert log == [1, 1, 1]


def test_other_objects_pass_as_they_are():
    lock, client = threading.Lock(), object()
    holder = Box([{"lock": lock}])
    token = {"client": client, "holder": holder, "pair": Pair([], lock)}
    (out,) = objects(lambda x: df.operator(lambda y: y)(x)).run_static({"x": [token]})["y"]
    assert out is not token
    assert all(out[key] is token[key] for key in token)


def test_a_copy_keeps_shared_parts_and_cycles():
    shared = [1]
    token = {"a": shared, "b": (shared,), "c": Box(shared)}
    token["self"] = token
    for made in (seal(token), unshare(token)):
        assert made["a"] is made["b"][0] is made["c"].items
        assert made["a"] is not shared
        assert made["self"] is made


def test_an_array_is_copied_once_however_far_it_travels():
    seen = []

    @df.operator
    def look(message):
        seen.append(message["frame"])
        return message

    frame = np.arange(4.0)
    objects(lambda x: look(look(look(x)))).run_static({"x": [{"frame": frame}]})
    assert seen[0] is seen[1] is seen[2]
    assert not np.shares_memory(seen[0], frame)
    with pytest.raises(ValueError, match="WRITEABLE"):
        seen[0].setflags(write=True)


@pytest.mark.parametrize(
    ("token", "spoil", "look"),
    [
        (bytearray(2), lambda t: t.__setitem__(0, 1), bytes),
        (memoryview(bytearray(2)), lambda t: t.__setitem__(0, 1), bytes),
        ({1}, lambda t: t.add(2), sorted),
        (np.zeros(1, "i4,i4")[0], lambda t: t.__setitem__(0, 1), lambda t: t.tolist()),
        (np.array([[1], []], object), lambda t: t[0].append(2), lambda t: list(t[0])),
        (np.ma.array([1, 2], mask=[0, 0]), lambda t: t.__setitem__(0, np.ma.masked), str),
        (np.random.default_rng(0), lambda t: t.random(), lambda t: str(t.bit_generator.state)),
        (random.Random(0), lambda t: t.random(), lambda t: t.getstate()),
    ],
)
def test_the_rarer_kinds_of_plain_data(token, spoil, look):
    before, sealed = look(token), seal([token])[0]
    spoil(token)
    assert look(sealed) == before != look(token)


def test_a_token_that_is_nested_too_deeply_is_refused():
    token = []
    for _ in range(5000):
        token = [token]
    with objects(lambda x: x).open_static_stream() as stream:
        with pytest.raises(df.InputError, match="input 'x'.*nested too deeply"):
            stream.step({"x": token})
        assert stream.step({"x": 1}) == {"y": [1]}


OPENING = {"lines": ["hello"]}


class Transcript:
    def __init__(self):
        self.lines = ["hello"]


STARTS = {
    "a part of a setting": lambda self, config: config["lines"],
    "a global": lambda self, config: OPENING["lines"],
    "a class attribute": lambda self, config: self.greeting["lines"],
    "an object's attribute": lambda self, config: config["transcript"].lines,
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
@pytest.mark.parametrize("hook", ["__init__", "open"])
def test_declared_state_is_each_streams_own_wherever_it_starts(start, hook):
    @df.operator(state=("chat",))
    class Chat:
        greeting = {"lines": ["hello"]}  # noqa: RUF012

        def __init__(self, config):
            self.config = config
            if hook == "__init__":
                self.chat = {"lines": start(self, config)}

        def open(self):
            if hook == "open":
                self.chat = {"lines": start(self, self.config)}

        def __call__(self, line):
            self.chat["lines"].append(line)
            return self.chat["lines"]

    program = objects(Chat({"lines": ["hello"], "transcript": Transcript()}))
    for caller in "ab":
        assert program.run_static({"x": [caller]}) == {"y": [["hello", caller]]}


def test_state_that_an_instance_made_stays_tied_to_its_other_attributes():
    @df.operator(state=("items", "buffer"))
    class Tied:
        def __init__(self):
            self.items, self.buffer = [], np.zeros(4)
            self.push, self.head = self.items.append, self.buffer[:1]

        def __call__(self, x):
            self.push(x)
            self.head += x
            return len(self.items), self.buffer.sum()

    assert objects(Tied()).run_static({"x": [1, 2]}) == {"y": [(1, 1), (2, 3)]}


def test_reset_keeps_what_state_shares_and_leaves_a_client_alone():
    client = Transcript()

    @df.operator(state=("all", "current", "buffer", "head", "tools"))
    class Sessions:
        def __init__(self, client):
            self.current = []
            self.all = [self.current]
            self.buffer = np.zeros((2, 2), order="F")
            self.head = self.buffer[0]
            self.tools = {"client": client, "lock": threading.Lock(), "own": Transcript()}

        def __call__(self, x):
            self.current.append(x)
            self.head += x
            self.tools["own"].lines.append(x)
            assert self.tools["client"] is client
            assert self.buffer.flags.f_contiguous
            return self.all, self.buffer.sum(), self.tools["own"].lines

    with objects(Sessions(client)).open_static_stream() as stream:
        stream.step({"x": 1})
        stream.reset()
        assert stream.step({"x": 2}) == {"y": [([[2]], 4, ["hello", 2])]}


def test_stack_keeps_masks():
    rows = [np.ma.array([1, 2], mask=[0, 1])] * 2
    (out,) = objects(lambda x: flow.stack(x, 2)).run_static({"x": rows})["y"]
    assert out.tolist() == [[1, None]] * 2


def test_a_graphs_defaults_are_a_copy():
    graph = df.Graph()
    history = graph.parameter("history", {"said": []})
    graph.output("y", df.operator(lambda x, history: history)(graph.input("x", ()), history))
    program = df.compile(graph)
    graph.defaults["history"]["said"].append("later")
    assert program.run_static({"x": [0.0]}) == {"y": [{"said": []}]}


def test_a_copy_of_random_plain_data_is_what_deepcopy_gives():
    def draw(rng, pool, depth):
        if depth == 0 or rng.random() < 0.4:
            return rng.choice([1, "a", None, 2.5, *pool])
        items = [draw(rng, pool, depth - 1) for _ in range(rng.randrange(4))]
        pool.append(made := rng.choice([list, lambda x: dict(enumerate(x)), Box])(items))
        return made

    for seed in range(300):
        rng, pool = random.Random(seed), []
        token = {key: draw(rng, pool, rng.randrange(3)) for key in range(rng.randrange(5))}
        for made in (seal(token), unshare(token)):
            # A pickle shows which parts are one object, and a pair's shows what the two share.
            assert pickle.dumps([token, made]) == pickle.dumps([token, copy.deepcopy(token)])


def test_a_list_of_flat_records_is_copied_and_keeps_what_it_shares():
    row = {"n": 1}
    given = {"last": row, "rows": [row, {"n": 2}, row]}
    (got,) = objects(lambda x: x).run_static({"x": [given]})["y"]
    assert got == given
    assert got["last"] is got["rows"][0] is got["rows"][2] is not row
    assert got["rows"][1] is not given["rows"][1]
