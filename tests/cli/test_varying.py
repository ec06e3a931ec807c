"""The commands, on models whose lengths vary."""

import json

import numpy as np
import pytest

from tests.onnx.models import save_text, session
from tests.onnx.test_varying import ENCODER, SYNTHESISER, ids
from tests.server.serving import command, eventually
from tests.server.test_silero import tensor

DECODER = """decoder (float[batch, length] x, int64[batch, "past_length + length"] mask,
    float[batch, past_length] past) => (float[?] y, float[batch, "past_length + length"] present)
<int64[1] last = {1}> {
    present = Concat<axis = 1>(past, x)  real = Cast<to = 1>(mask)  kept = Mul(present, real)
    y = ReduceSum<keepdims = 0>(kept, last)
}"""


@pytest.fixture(autouse=True)
def models(tmp_path):
    for name, text in {"encoder": ENCODER, "voice": SYNTHESISER, "decoder": DECODER}.items():
        save_text(tmp_path / f"{name}.onnx", text)


def test_run_writes_results_whose_lengths_depend_on_the_data(succeeds, tmp_path):
    np.save(tmp_path / "ids.npy", rows := np.array([[1, 2, 3], [8, 8, 7]]))
    lines = succeeds("run voice.onnx ids.npy --set speed=4 --backend numpy --format jsonl")
    for line, row in zip(lines.splitlines(), rows, strict=True):
        feeds = {"ids": row[None], "speed": np.array(4, "f4")}
        (expected,) = session(tmp_path / "voice.onnx").run(None, feeds)
        np.testing.assert_allclose(np.ravel(json.loads(line)["y"]), expected.ravel(), atol=1e-5)


def test_bench_makes_a_mask_as_long_as_the_cache(succeeds):
    figures = succeeds("bench decoder.onnx --state auto --shape x=1,3 --seconds 0.05 --json")
    assert json.loads(figures)["inputs"] == {"x": "float32 (1, 3)", "mask": "int64 (1, 3)"}


def test_show_lists_the_sizes(succeeds):
    shown = succeeds("show decoder.onnx --state auto --backend numpy --shape mask=1,?")
    assert "(1, x[1] + decoder/past.previous[1])" in shown


def test_serve_takes_any_length_and_its_recording_replays(succeeds, tmp_path):
    decoder = [tmp_path / "decoder.onnx", "--state", "auto"]
    with command(tmp_path, tmp_path / "encoder.onnx", *decoder, "--record", tmp_path) as server:
        for length in (5, 1):
            step = {"ids": ids(length), "mask": np.ones((1, length), int)}
            (y,) = server.infer("encoder", step).json()["outputs"]
            (expected,) = session(tmp_path / "encoder.onnx").run(None, step)
            np.testing.assert_allclose(np.reshape(y["data"], y["shape"]), expected, atol=1e-5)
        refused = server.infer("encoder", {"ids": ids(4), "mask": ids(2)})
        assert "input 'mask' has size 2, but must have size 4" in refused.json()["error"]
        with server.triton() as client:
            for total, new in [(3, 3), (4, 1)]:
                x, mask = np.ones((1, new), "f4"), np.ones((1, total), int)
                inputs = [tensor("x", x, "FP32"), tensor("mask", mask, "INT64")]
                place = {"sequence_start": total == 3, "sequence_end": total == 4}
                assert (
                    client.infer("decoder", inputs, sequence_id=1, **place).as_numpy("y") == total
                )
        (event,) = eventually(lambda: [e for e in server.events() if e.get("model") == "decoder"])
    assert "match" in succeeds("replay", event["recording"], *decoder)
