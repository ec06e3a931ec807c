"""From a failure to a test: the fixture, rewriting, and redaction."""

import contextlib
import dataclasses
import os
import re
import stat

import pytest

import dataflow as df
from dataflow import flow
from tests.running import objects

Failed = pytest.fail.Exception
WORDS = ["4", "2", "none", "8"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.mcap"


@pytest.fixture
def updating(request, monkeypatch):
    monkeypatch.setattr(request.config.option, "update_recordings", True)


def service(parse=int, url="/n/", label=str, stored=lambda n: n, **policy):
    def build(x):
        number = df.operator(**policy)(lambda word: parse(word))(x, name="parse")
        address = df.operator(lambda n: f"{url}{n}")(number, name="address")
        body = df.operator(pure=False)(str.upper)(address, name="fetch")
        df.operator(outputs=())(print)(df.operator(lambda n: stored(n))(number), name="store")
        return df.operator(lambda body: label(body))(body, name="label")

    return objects(build)


def record(program, tokens, file, **options):
    with contextlib.suppress(df.NodeError):
        program.run_static({"x": tokens}, record=file, **options)


def lenient(word):
    return int(word) if word.isdigit() else 0


def test_a_recorded_failure_fails_the_test_unless_it_is_expected(file, replay):
    record(service(), WORDS, file)
    with pytest.raises(Failed, match="(?s)invalid literal.*raises=df.NodeError"):
        replay(file, service())
    with pytest.raises(Failed, match="invalid literal"):
        replay(file, service(), raises=KeyError)
    assert replay(file, service(), raises=df.NodeError).matches
    assert replay(file, service(), raises=ValueError).error.firing == 2
    with pytest.raises(Failed, match="it does not fail"):
        replay(file, service(lenient), raises=df.NodeError)


@pytest.mark.parametrize(
    "mend",
    [
        {"parse": lenient},
        {"parse": lambda word: int(word) if word.isdigit() else df.NOTHING},
        {"fallback": lambda error, word: 0},
        {"restarts": 1},
    ],
)
def test_a_mend_passes_only_with_all_that_came_before_the_same(mend, file, replay):
    record(service(), WORDS, file)
    report = replay(file, service(**mend))
    assert (report.mended, report.error, report.outputs) == (True, None, {"y": ["/N/4", "/N/2"]})
    assert report.divergence.inputs == ["none"]
    for harm in {"label": str.lower}, {"url": "/m/"}, {"stored": lambda n: -n}:
        with pytest.raises(Failed, match="differs at firing 0"):
            replay(file, service(**mend, **harm))


def test_a_mend_that_moves_the_failure_or_changes_it_does_not_pass(file, replay):
    record(service(), WORDS, file)
    with pytest.raises(Failed, match="ZeroDivisionError"):
        replay(file, service(lenient, stored=lambda n: n * n // n))
    with pytest.raises(Failed, match="it fails, but not with ValueError"):
        replay(file, service({"4": 4, "2": 2}.__getitem__), raises=df.NodeError)


def test_a_mend_may_keep_a_bad_token_from_a_sink(file, replay):
    def program(keeps):
        store = df.operator(outputs=())(lambda x: 1 / x)
        return objects(lambda x: store(flow.keep(x, df.operator(keeps)(x)), name="store"))

    record(program(lambda x: True), [1, 2, 0], file)
    assert replay(file, program(lambda x: bool(x))).mended
    assert not df.replay(file, program(lambda x: x == 1)).mended


@pytest.mark.usefixtures("updating")
@pytest.mark.parametrize(
    "change",
    [
        {"label": str.lower},
        {"stored": lambda n: -n},
        {"stored": lambda n: n if n > 2 else df.NOTHING},
    ],
)
def test_an_update_takes_new_outputs_and_new_calls_of_sinks(change, file, replay, request):
    record(service(), ["4", "2", "8"], file)
    file.chmod(0o644)
    assert replay(file, service(**change)).matches
    assert (df.replay(file, service()).matches, stat.S_IMODE(file.stat().st_mode)) == (False, 0o600)
    assert replay(file, service()).matches
    assert [str(file) in line for _, line in request.node.user_properties] == [True, True]
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.usefixtures("updating")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"url": "/m/"}, "its input is not the recorded one"),
        ({"label": lambda body: 1 / 0}, "it fails, and did not"),
        ({"parse": lambda word: df.NOTHING if word == "8" else int(word)}, "less input"),
    ],
)
def test_an_update_refuses_a_crash_or_another_request(change, reason, file, replay):
    record(service(), ["4", "2", "8"], file)
    before = file.read_bytes()
    with pytest.raises(Failed, match=f"cannot be rewritten, since .*{reason}"):
        replay(file, service(**change), raises=df.NodeError)
    assert file.read_bytes() == before


@dataclasses.dataclass
class Account:
    owner: str
    notes: dict


class Denied(Exception):
    def __init__(self, who):
        super().__init__(f"{who} may not")
        self.who = who
        self.add_note(f"asked by {who}")


def accounts():
    @df.operator(state=("seen",))
    class Remember:
        def __init__(self):
            self.seen = []

        def __call__(self, request, sender):
            self.seen.append(request["email"])
            return f"{request['email']} for {sender}, after {self.seen[0]}"

    @df.operator(retries=1, backoff=0, pure=False)
    def look_up(text):
        who = text.split()[0]
        if who.startswith("eve"):
            raise Denied(who) from KeyError(who)
        return Account(who, {who: who.encode()})

    graph = df.Graph()
    sender = graph.parameter("sender", "nobody", dtype=object)
    graph.output("y", look_up(Remember()(graph.input("x", dtype=object), sender)))
    return df.compile(graph)


def scrub(part):
    if isinstance(part, bytes):
        return b""
    return re.sub(r"(\w)\w*@secret", r"\1@example", part) if isinstance(part, str) else part


def blank(part):
    return "x" if isinstance(part, str) else b"" if isinstance(part, bytes) else part


@pytest.mark.parametrize("scrubber", [scrub, blank])
@pytest.mark.parametrize("whole", [True, False], ids=["file", "flight"])
def test_a_redacted_copy_has_no_secret_and_fails_alike(scrubber, whole, file, tmp_path):
    program, clean = accounts(), tmp_path / "clean.mcap"
    recorder = file if whole else df.FlightRecorder(file, max_bytes=4000)
    opened = program.open_static_stream(record=recorder, parameters={"sender": "root@secret"})
    with pytest.raises(df.NodeError), opened as stream:  # noqa: PT012
        for name in ["ann"] + ["bob"] * 20:
            stream.step({"x": {"email": f"{name}@secret"}})
        stream.set(sender="admin@secret")
        stream.step({"x": {"email": "eve@secret"}})
    report = df.replay(file, program, redact=scrubber, record=clean)
    assert (report.matches, type(report.error.__cause__).__name__) == (True, "Denied")
    assert (b"secret" in file.read_bytes(), b"secret" in clean.read_bytes()) == (True, False)
    assert (len(report.outputs["y"]) == 21) == whole
    assert df.replay(clean, accounts()).matches
    assert stat.S_IMODE(clean.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("program", "scrubber", "message"),
    [
        (service(), lambda part: "1" if part == "none" else part, "once it is scrubbed"),
        (service(), lambda part: "?" if part == "2" else part, "once it is scrubbed"),
        (service(label=str.lower), lambda part: part, "the program that it replays on"),
        (service(), lambda part: part["email"], "redact= raised TypeError for a str"),
        (service(), print, "must give text for text"),
    ],
)
def test_a_copy_that_would_show_something_else_is_not_left(program, scrubber, message, file):
    record(service(), WORDS, file)
    with pytest.raises(df.DataflowError, match=message):
        df.replay(file, program, redact=scrubber, record=file.with_name("clean.mcap"))
    assert list(file.parent.iterdir()) == [file]


def test_a_copy_may_be_made_after_the_mend_and_never_overwrites(file, tmp_path, replay):
    record(service(), WORDS, file)
    df.replay(file, service(lenient), redact=scrub, record=tmp_path / "clean.mcap")
    assert replay(tmp_path / "clean.mcap", service(lenient)).matches
    assert df.replay(tmp_path / "clean.mcap", service()).error.node == "parse"
    with pytest.raises(df.InputError, match="never overwrites"):
        df.replay(file, service(), redact=scrub, record=file)
    with pytest.raises(df.UsageError, match="give record= a path"):
        df.replay(file, service(), redact=scrub)
    assert df.replay(file, service()).matches


def test_only_their_owner_may_read_recordings(file, tmp_path):
    before = os.umask(0)
    try:
        record(service(), WORDS, file)
        record(service(), WORDS, df.FlightRecorder(tmp_path / "flight.mcap"))
    finally:
        os.umask(before)
    assert [stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()] == [0o600] * 2
