"""The page, in a headless Chromium."""

import contextlib
import os
import re
import shutil

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

import dataflow as df
from dataflow.server import Application
from examples.speech_segments import build_graph
from tests.server.serving import documented, in_thread, program
from tests.shared import CLIP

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


@pytest.fixture(scope="module")
def site():
    programs = {"vad": df.compile(build_graph()), "louder": program("louder")}
    programs["total"] = program("total")
    with in_thread(Application(programs, token=TOKEN)) as server:
        server.http.headers["Authorization"] = f"Bearer {TOKEN}"
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=BROWSER, args=FLAGS)
        with contextlib.closing(launched):
            yield launched


@pytest.fixture
def visitor(browser, site):
    """A page that must raise no error, and ask nothing of any other place."""
    urls, errors = [], []
    with contextlib.closing(browser.new_page()) as page:
        page.on("request", lambda request: urls.append(request.url))
        page.on("websocket", lambda socket: urls.append(socket.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda said: "Policy" in said.text and errors.append(said.text))
        page.goto(site.url)
        yield page
    assert errors == []
    assert [url for url in urls if site.address not in url or TOKEN in url] == []


def log_in(page, token=TOKEN):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Connect").click()


def choose(page, model):
    log_in(page)
    page.get_by_label("Model").select_option(model)
    expect(page.locator("#graph")).to_contain_text(model)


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
    track = visitor.locator("figure[data-name=talking]")
    expect(track).to_contain_text(f"{frames} tokens, from 0 to 1")
    inked = """(c) => c.getContext("2d").getImageData(0, 0, c.width, c.height).data.some(Boolean)"""
    assert track.locator("canvas").evaluate(inked)


def test_audio_that_comes_back_can_be_heard(visitor, tmp_path):
    choose(visitor, "louder")
    visitor.get_by_label("gain").fill("3")
    visitor.get_by_label("gain").blur()
    soundfile.write(tmp_path / "steps.wav", np.repeat([-0.125, 0.25], 4000), 16000, "FLOAT")
    visitor.locator("#file").set_input_files(tmp_path / "steps.wav")
    track = visitor.locator("figure[data-name=loud]")
    expect(track).to_contain_text("0.50 s at 16000 Hz, from -0.375 to 0.75")
    expect(track.locator("audio")).to_have_js_property("duration", 0.5)
    (tmp_path / "notes.wav").write_text("no audio")
    visitor.locator("#file").set_input_files(tmp_path / "notes.wav")
    expect(visitor.locator("#progress")).to_contain_text("notes.wav is not audio")


def test_the_microphone_streams_while_the_graph_shows_its_rates(visitor):
    log_in(visitor)
    visitor.get_by_role("button", name="Use the microphone").click()
    expect(visitor.locator("#streams")).to_contain_text("websocket")
    expect(visitor.locator(".counts.busy").first).to_have_text(re.compile(r"^[1-9][\d.]*/s"))
    visitor.get_by_role("button", name="Stop").click()
    expect(visitor.locator("#progress")).to_have_text(re.compile(r"Microphone: done, with [1-9]"))
    expect(visitor.locator("#streams tr")).to_have_count(0)


def test_a_clients_text_stays_text(visitor, site):
    site.infer("total", {}, sequence_id=MARKUP, sequence_start=True)
    choose(visitor, "total")
    expect(visitor.locator("#no-audio")).to_be_visible()
    expect(visitor.get_by_role("cell", name="http")).to_be_visible()
    assert (visitor.locator("img").count(), visitor.title()) == (0, "dataflow")
    site.infer("total", {}, sequence_id=MARKUP, sequence_end=True)


def test_the_javascript_client_in_the_docs(browser, server):
    (sample,) = documented("js")
    code = sample.replace("127.0.0.1:8000", server.address).replace("silero_vad", "louder")
    with contextlib.closing(browser.new_page()) as page:
        page.goto(server.url)
        ending = "return new Promise((done) => (socket.onclose = (e) => done([e.code, count])));"
        counting = "let count = 0; const console = { log: (_, data) => (count += data.length) };"
        assert page.evaluate(f"() => {{ {counting} {code} {ending} }}") == [1000, 16000]
