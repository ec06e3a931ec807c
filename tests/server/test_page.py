"""The page, in a headless Chromium."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import threading

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

import dataflow as df
from dataflow import ops, signal
from dataflow.server import Application, Limits, Model
from tests.server.serving import documented, in_thread, program
from tests.shared import CLIP, packaged_silero

NAMES = (os.environ.get("DATAFLOW_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome")
BROWSER = next(filter(None, map(shutil.which, NAMES)), None)
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
TOKEN = "made-up-for-this-test"
MARKUP = "<img src=x onerror=\"document.title='run'\">"

pytestmark = pytest.mark.skipif(
    BROWSER is None, reason="no Chromium on PATH; install it, or name it in DATAFLOW_TEST_BROWSER"
)
expect.set_options(timeout=30_000)


def vad():
    silero = df.load_onnx(packaged_silero(), state="auto", constants={"sr": 16000})
    graph = df.Graph("vad")
    frames = signal.frame(graph.input("audio", (None,)), 576, 512)
    graph.output("talking", silero(frames[None])[0, 0] > 0.5)
    return graph


def tunable():
    """Its input has no rate, and it has a parameter of each kind."""
    graph = df.Graph("tunable")
    level = ops.max(signal.frame(graph.input("audio", (None,)), 1600), axis=0)
    scaled = level * graph.parameter("gain", 2.0) + graph.parameter("count", 3).astype("float32")
    graph.output("level", ops.where(graph.parameter("enabled", True), scaled, -1.0))
    return graph


def framed():
    """Like an ONNX file, it declares nothing: 256 samples in, and 256 out."""

    @df.operator
    def peak(x):
        return float(x.max())

    @df.operator
    def remark(x):
        return MARKUP

    graph = df.Graph("framed")
    x = graph.input("samples", (1, 256))
    graph.output("cleaned", x * 0.5)
    graph.output("features", x[0, :80])
    graph.output("peak", peak(x))
    graph.output("remark", remark(x))
    return graph


class Suspendable:
    """An application whose event loop can be held still, as that of a suspended process is."""

    def __init__(self, models, **options):
        self.application = Application(models, limits=Limits(drain_seconds=0.01), **options)

    async def __call__(self, scope, receive, send):
        self.loop = asyncio.get_running_loop()
        await self.application(scope, receive, send)

    @contextlib.contextmanager
    def suspended(self):
        resumed = threading.Event()
        self.loop.call_soon_threadsafe(resumed.wait)
        try:
            yield
        finally:
            resumed.set()


@pytest.fixture(scope="module")
def site():
    models = {
        "vad": df.compile(vad()),
        "louder": program("louder"),
        "parrot": program("parrot"),
        "total": program("total"),
        "tunable": df.compile(tunable(), "numpy"),
        "framed": Model(df.compile(framed(), "numpy"), frame=256, rate=16000),
    }
    application = Suspendable(models, token=TOKEN)
    with in_thread(application) as server:
        server.http.headers["Authorization"] = f"Bearer {TOKEN}"
        server.suspended = application.suspended
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=BROWSER, args=FLAGS)
        with contextlib.closing(launched):
            yield launched


@pytest.fixture(scope="module")
def tab(browser):
    """One for all the tests, as each costs a process. It notes its requests and its errors."""
    with contextlib.closing(browser.new_page()) as page:
        page.urls, page.errors = [], []
        page.on("request", lambda request: page.urls.append(request.url))
        page.on("websocket", lambda socket: page.urls.append(socket.url))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda said: "Policy" in said.text and page.errors.append(said.text))
        yield page


@pytest.fixture
def visitor(tab, site, tmp_path):
    """A page that must raise no error, and ask nothing of any other place."""
    tab.urls, tab.errors, tab.folder = [], [], tmp_path
    tab.set_viewport_size({"width": 1000, "height": 700})
    tab.goto(site.url)
    yield tab
    assert tab.errors == []
    assert [url for url in tab.urls if "//127.0.0.1:" not in url or TOKEN in url] == []


def log_in(page, token=TOKEN):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Connect").click()


def choose(page, model):
    log_in(page)
    page.get_by_label("Model").select_option(model)
    expect(page.locator("#graph")).to_contain_text(model)


def send(page, samples, name="clip.wav"):
    """`samples` are at 16 kHz, or else the bytes of a file."""
    file = page.folder / name
    if isinstance(samples, bytes):
        file.write_bytes(samples)
    else:
        soundfile.write(file, samples, 16000, "FLOAT")
    page.locator("#file").set_input_files(file)


def press(page, name):
    page.get_by_role("button", name=name).click()


def track(page, name):
    return page.locator(f"figure[data-name={name}]")


def drawn_from(page, name):
    """How far along a plot its curve first reaches the top, from 0 to 1."""
    first = """(canvas) => {
        const { data } = canvas.getContext("2d").getImageData(0, 12, canvas.width, 1);
        const isCurve = (_, at) => at % 4 === 3 && data[at] && data[at - 3] < 100;
        return data.findIndex(isCurve) / data.length;
    }"""
    share = track(page, name).locator("canvas").evaluate(first)
    assert share >= 0
    return share


def enter(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_label(label).blur()


def test_it_asks_for_the_token_and_plots_a_dropped_file(visitor):
    log_in(visitor, "wrong")
    expect(visitor.get_by_role("alert")).to_have_text("the token is wrong")
    log_in(visitor)
    expect(visitor.locator("#graph")).to_contain_text("0/s, 0 queued")
    dropped = visitor.evaluate_handle(
        """(bytes) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.from(bytes, (c) => c.charCodeAt(0))], "a.wav"));
            return transfer;
        }""",
        CLIP.read_bytes().decode("latin-1"),
    )
    visitor.locator("#drop").dispatch_event("drop", {"dataTransfer": dropped})
    frames = -(-soundfile.info(CLIP).frames // 512)
    expect(visitor.locator("#progress")).to_have_text(f"a.wav: done, with {frames} output tokens.")
    expect(track(visitor, "talking")).to_contain_text(f"{frames} tokens, from 0 to 1")
    assert drawn_from(visitor, "talking") < 0.2


def test_audio_can_be_heard_and_a_bad_file_leaves_no_earlier_result(visitor):
    choose(visitor, "louder")
    visitor.get_by_label("gain").fill("3")  # and the focus stays there
    for bad, cause in ((b"no audio", "finds no audio in it"), (b"", "the file is empty")):
        send(visitor, np.repeat([-0.125, 0.25], 4000))
        expect(track(visitor, "loud")).to_contain_text("0.50 s at 16000 Hz, from -0.375 to 0.75")
        expect(track(visitor, "loud").locator("audio")).to_have_js_property("duration", 0.5)
        send(visitor, bad, "notes.wav")
        expect(visitor.locator("#progress")).to_have_text(re.compile(f"^notes.wav: .*{cause}"))
        expect(visitor.locator("figure")).to_have_count(0)


def test_frames_of_audio_are_played_and_all_plots_share_a_time_axis(visitor):
    choose(visitor, "framed")
    send(visitor, np.repeat([0, 0.5], [24_000, 8_000]), f"{MARKUP}.wav")
    expect(visitor.locator("#progress")).to_contain_text(f"{MARKUP}.wav: done")
    expect(track(visitor, "cleaned").locator("audio")).to_have_js_property("duration", 2)
    expect(track(visitor, "cleaned").locator(".scale span")).to_have_text(["0.25", "0"])
    expect(track(visitor, "features").locator(".scale span")).to_have_text(["[79]", "[0]"])
    expect(track(visitor, "features").locator("audio")).to_have_count(0)
    expect(track(visitor, "peak")).to_contain_text("the graph does not tell their times")
    expect(track(visitor, "remark")).to_contain_text(MARKUP)
    assert (visitor.locator("img").count(), visitor.title()) == (0, "dataflow")

    canvas = track(visitor, "cleaned").locator("canvas")
    plot, tick = canvas.bounding_box(), visitor.get_by_text("1 s", exact=True).bounding_box()
    assert tick["x"] + tick["width"] / 2 == pytest.approx(plot["x"] + plot["width"] / 2, abs=2)
    for name in ("samples", "cleaned", "features"):
        assert drawn_from(visitor, name) == pytest.approx(0.75, abs=0.01)
    canvas.click(position={"x": 0.75 * plot["width"], "y": 9})
    expect(visitor.locator("output")).to_have_text(re.compile(r"At 1\.(49|50|51) s"))
    playhead = (
        "(plot) => parseFloat(getComputedStyle(plot, '::after').left) - plot.lastChild.offsetLeft"
    )
    place = track(visitor, "samples").locator(".plot").evaluate(playhead)
    assert place == pytest.approx(0.75 * plot["width"], abs=2)
    track(visitor, "cleaned").locator("audio").evaluate("(player) => player.play()")
    expect(visitor.locator("output")).to_have_text("At 2.00 s")


def test_a_bad_value_is_told_at_its_field_and_the_stream_goes_on(visitor):
    choose(visitor, "tunable")
    enter(visitor, "Sample rate", "")
    send(visitor, np.ones(1600))
    expect(visitor.get_by_role("alert")).to_contain_text("Enter a whole number from 8000 to 96000")
    expect(visitor.locator("#progress")).to_contain_text("correct the sample rate")
    enter(visitor, "Sample rate", "16000")
    visitor.get_by_label("real time").check()
    send(visitor, np.ones(60 * 16000))
    expect(track(visitor, "level")).to_contain_text("from 5 to 5")
    for label, text, advice in [
        ("gain", "", "Enter a number, such as 0.5. Until then it is 2."),
        ("gain", "abc", "Enter a number, such as 0.5. Until then it is 2."),
        ("gain", "1e39", "Enter a smaller number. Until then it is 2."),
        ("count", "1.5", "Enter a whole number. Until then it is 3."),
    ]:
        enter(visitor, label, text)
        expect(visitor.locator(".field", has_text=label).get_by_role("alert")).to_have_text(advice)
    enter(visitor, "gain", "4")
    expect(visitor.get_by_role("alert")).to_have_count(1)
    expect(track(visitor, "level")).to_contain_text("from 5 to 7")
    visitor.get_by_label("enabled").uncheck()
    expect(track(visitor, "level")).to_contain_text("from -1 to 7")

    expect(visitor.locator("output")).to_contain_text("of 60.00 s")
    assert 0 < visitor.get_by_role("progressbar").evaluate("(bar) => bar.value") < 1
    press(visitor, "Stop")
    stopped = re.compile(r"clip.wav: stopped at (\d+\.\d)0 s of 60.00 s, with (\d+) output tokens")
    expect(visitor.locator("#progress")).to_have_text(stopped)
    seconds, tokens = stopped.match(visitor.locator("#progress").inner_text()).groups()
    assert int(tokens) == round(10 * float(seconds))


WATCH_MICROPHONE = """() => {
    const devices = navigator.mediaDevices, open = devices.getUserMedia.bind(devices);
    devices.getUserMedia = async (wanted) => (window.microphone = await open(wanted));
}"""


def test_the_microphone_streams_and_the_table_fits_a_phone(visitor):
    visitor.set_viewport_size({"width": 390, "height": 800})
    log_in(visitor)
    press(visitor, "Use the microphone")
    expect(visitor.locator("#streams")).to_contain_text("websocket")
    expect(visitor.locator(".counts.busy").first).to_have_text(re.compile(r"^[1-9][\d.]*/s"))
    broken = """() => [...document.querySelectorAll("td, th")].filter((cell) => {
        const text = document.createRange();
        text.selectNodeContents(cell);
        const lines = new Set([...text.getClientRects()].map((part) => part.top)).size;
        const isCut = cell.scrollWidth > cell.clientWidth;
        return lines > 1 || isCut || cell.getBoundingClientRect().right > 390;
    }).map((cell) => cell.textContent)"""
    assert visitor.evaluate(broken) == []
    assert visitor.evaluate("document.documentElement.scrollWidth") == 390
    press(visitor, "Stop")
    expect(visitor.locator("#progress")).to_have_text(re.compile(r"Microphone: done, with [1-9]"))
    expect(visitor.locator("#streams tr")).to_have_count(0)


WATCH_SOUNDS = """() => {
    window.sounds = [];
    const { start, stop } = AudioBufferSourceNode.prototype;
    AudioBufferSourceNode.prototype.start = function (at) {
        const [level] = this.buffer.getChannelData(0);
        sounds.push((this.noted = { at, seconds: this.buffer.duration, level }));
        start.call(this, at);
    };
    AudioBufferSourceNode.prototype.stop = function () {
        this.noted.stopped = true;
        stop.call(this);
    };
}"""


def test_a_call_by_files_is_read_heard_and_interrupted(visitor):
    choose(visitor, "parrot")
    visitor.evaluate(WATCH_SOUNDS)
    state, turns = visitor.locator(".call-state"), visitor.locator(".turn")
    answer = "agent You spoke. <b>Go on.</b>"
    send(visitor, np.ones(8000))
    expect(turns).to_have_text(["caller 0.5 s", answer])
    visitor.wait_for_function("() => sounds.length === 2")
    expect(state).to_have_text("Answering")
    first, second = visitor.evaluate("sounds")
    assert (first["seconds"], first["level"], second["at"] - first["at"]) == pytest.approx(
        (25, 0.25, 25)
    )

    send(visitor, b"no audio", "notes.wav")
    expect(visitor.locator("#progress")).to_contain_text("notes.wav: this browser finds no audio")
    send(visitor, np.ones(6400))
    expect(turns).to_have_text(["caller 0.5 s", f"{answer}interrupted", "caller 0.4 s", answer])
    visitor.wait_for_function("() => sounds.length === 4")
    sounds = visitor.evaluate("sounds")
    assert ["stopped" in each for each in sounds] == [True, True, False, False]
    assert sounds[2]["at"] < first["at"] + 25

    press(visitor, "Interrupt")
    expect(state).to_have_text("Listening")
    assert visitor.evaluate("sounds.every((each) => each.stopped)")
    enter(visitor, "times", "0.1")
    send(visitor, np.ones(4800))
    visitor.wait_for_function("() => sounds.length === 6")
    expect(state).to_have_text("Listening")
    press(visitor, "Hang up")
    expect(visitor.locator("#progress")).to_contain_text("Call: ended after")
    expect(turns.last).to_have_text(answer)
    expect(visitor.locator("#streams tr")).to_have_count(0)


def test_a_call_by_microphone_cancels_the_echo(visitor):
    choose(visitor, "parrot")
    visitor.evaluate(WATCH_MICROPHONE)
    press(visitor, "Use the microphone")
    expect(visitor.locator(".call-state")).to_have_text("Listening")
    assert visitor.evaluate("microphone.getTracks()[0].getSettings().echoCancellation")
    press(visitor, "Hang up")
    assert not visitor.evaluate("microphone.active")


def test_a_refused_microphone_and_a_model_with_no_audio_are_explained(visitor):
    log_in(visitor)
    refuse = "Promise.reject(new DOMException('Permission denied', 'NotAllowedError'))"
    visitor.evaluate(f"() => void (navigator.mediaDevices.getUserMedia = () => {refuse})")
    press(visitor, "Use the microphone")
    expect(visitor.locator("#progress")).to_contain_text("allow it in this site's settings")
    visitor.get_by_label("Model").select_option("total")
    expect(visitor.locator("#no-audio")).to_be_visible()


def test_a_server_that_hangs_is_shown_so_and_stop_still_frees_the_microphone(visitor, site):
    choose(visitor, "louder")
    visitor.evaluate(WATCH_MICROPHONE)
    press(visitor, "Use the microphone")
    expect(visitor.locator("#streams")).to_contain_text("websocket")
    expect(track(visitor, "loud").locator("canvas")).to_be_visible()
    with site.suspended():
        assert visitor.evaluate("microphone.active")
        press(visitor, "Stop")
        assert not visitor.evaluate("microphone.active")
        expect(visitor.locator("#progress")).to_contain_text("did not send its last outputs")
        expect(visitor.locator("#health")).to_contain_text("No answer", timeout=10_000)
        for old in ("#graph", "#streams"):
            expect(visitor.locator(old)).to_have_css("filter", "grayscale(1)")
        send(visitor, np.ones(1600))
        expect(visitor.locator("#progress")).to_contain_text("connecting")
        press(visitor, "Stop")
        expect(visitor.locator("#progress")).to_contain_text("stopped before any audio was sent")
    expect(visitor.locator("#health")).to_contain_text("Ready")
    expect(visitor.locator("#graph")).to_have_css("filter", "none")


def test_a_server_that_goes_and_comes_back_as_another_is_shown_afresh(visitor):
    with in_thread(Suspendable({"m": program("louder")})) as first:
        visitor.goto(first.url)
        enter(visitor, "gain", "5")
        visitor.get_by_label("real time").check()
        send(visitor, np.ones(60 * 16000))
        expect(track(visitor, "loud")).to_contain_text("from 5 to 5")
    lost = re.compile(r"failed at [\d.]+ s of 60.00 s: the connection was lost")
    expect(visitor.locator("#progress")).to_have_text(lost)
    expect(visitor.locator("#health")).to_contain_text("No answer")
    other = Model(df.compile(tunable(), "numpy"), parameters={"gain": 7})
    with in_thread(Suspendable({"m": other}), port=int(first.address.split(":")[1])):
        expect(visitor.locator("#progress")).to_contain_text("The server has restarted")
        expect(visitor.locator("#graph")).to_contain_text("tunable")
        expect(visitor.get_by_label("gain")).to_have_value("7")
        expect(visitor.locator("figure")).to_have_count(0)
        send(visitor, np.ones(1600))
        expect(track(visitor, "level")).to_contain_text("1 tokens, from 10 to 10")


def test_a_long_track_is_plotted_whole_and_says_what_its_player_lacks(visitor):
    """Sending hours of audio would be slow, so the track is fed directly."""
    captions = """async () => {
        const { Track } = await import("./static/track.js");
        const { Axis } = await import("./static/plot.js");
        const track = new Track("long", { dtype: "float32", shape: [null], rate: 16000 }, 16000);
        const minute = { numbers: new Float32Array(960000), shape: [960000] };
        return [40, 100].map((minutes) => {
            for (let count = 0; count < minutes; count++) track.add(minute);
            track.add({ numbers: Float32Array.of(minutes, NaN), shape: [2] });
            track.draw(new Axis(" s", 1));
            return track.figure.querySelector("figcaption span").textContent;
        });
    }"""
    assert visitor.evaluate(captions) == [
        "2400.00 s at 16000 Hz, from 0 to 40, 1 NaN or infinite",
        "8400.00 s at 16000 Hz, from 0 to 100, 2 NaN or infinite, "
        "the player has only the first 8340.00 s",
    ]


def test_an_envelope_holds_each_buckets_extremes_however_it_is_fed(visitor):
    random = np.random.default_rng(0)
    rows = random.integers(-99, 99, (9000, 2))
    chunks = np.split(rows, np.sort(random.integers(len(rows), size=40)))
    ranges = """async (text) => {
        const envelope = new (await import("./static/envelope.js")).Envelope(2);
        for (const chunk of JSON.parse(text)) envelope.add(Float32Array.from(chunk), 2);
        const at = (_, n) => [0, 1].map((lane) => envelope.range(lane, 4 * n, 4 * n + 4));
        return JSON.stringify(Array.from({ length: 2250 }, at));
    }"""
    found = visitor.evaluate(ranges, json.dumps([chunk.ravel().tolist() for chunk in chunks]))
    buckets = rows.reshape(-1, 4, 2)
    assert json.loads(found) == np.stack([buckets.min(1), buckets.max(1)], axis=-1).tolist()


def test_the_javascript_client_in_the_docs(visitor, server):
    (sample,) = documented("js")
    code = sample.replace("127.0.0.1:8000", server.address).replace("silero_vad", "louder")
    visitor.goto(server.url)
    ending = "return new Promise((done) => (socket.onclose = (e) => done([e.code, count])));"
    counting = "let count = 0; const console = { log: (_, data) => (count += data.length) };"
    assert visitor.evaluate(f"() => {{ {counting} {code} {ending} }}") == [1000, 16000]
