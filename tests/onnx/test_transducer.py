"""A transducer's greedy search: loops whose counts depend on the data, around three models."""

import numpy as np

import dataflow as df
from dataflow import flow, ops
from tests.onnx.models import save_text, session
from tests.onnx.test_varying import weights

BLANK, MOST_PER_FRAME = 0, 3

ENCODER = f"""encoder (float[1, 3, time] features) => (float[frames, 4] y)
<{weights("w", 4, 3, 3)}, int64[1] first = {{0}}> {{
    strided = Conv<strides = [2], pads = [1, 1]>(features, w)  active = Tanh(strided)
    channels = Squeeze(active, first)  y = Transpose(channels) }}"""
PREDICTOR = f"""predictor (int64 label, float[1, 1, 4] h) => (float[1, 1, 4] y)
<{weights("labels", 5, 1, 1, 4)}, {weights("w", 1, 12, 4)}, {weights("r", 1, 12, 4)}> {{
    x = Gather(labels, label)  steps, y = GRU<hidden_size = 4>(x, w, r, "", "", h) }}"""
JOINER = f"""joiner (float[4] frame, float[1, 1, 4] h) => (float[1, 1, 5] y)
<{weights("w", 4, 5)}, float[5] bias = {{0.6, 0, 0, 0, 0}}> {{
    sum = Add(frame, h)  active = Tanh(sum)  scores = MatMul(active, w)  y = Add(scores, bias) }}"""


def search(encoder, predictor, joiner, features):
    frames = encoder(features)

    def goes_on(time, emitted, h, labels):
        return time < ops.shape(frames)[0]

    def step(time, emitted, h, labels):
        label = ops.argmax(joiner(frames[time], h))
        return flow.cond(
            (label != BLANK) & (emitted < MOST_PER_FRAME),
            lambda: (
                time,
                emitted + 1,
                predictor(label, h),
                ops.concatenate([labels, label[None]]),
            ),
            lambda: (time + 1, emitted * 0, h, labels),
            varying_shapes=True,
        )

    start = np.int64(0), np.int64(0), np.zeros((1, 1, 4), np.float32), np.zeros(0, np.int64)
    return flow.while_loop(goes_on, step, *start, varying_shapes=True)[-1]


def by_hand(encoder, predictor, joiner, features):
    h, labels = np.zeros((1, 1, 4), np.float32), []
    for frame in encoder.run(None, {"features": features})[0]:
        for _ in range(MOST_PER_FRAME):
            if (label := joiner.run(None, {"frame": frame, "h": h})[0].argmax()) == BLANK:
                break
            labels.append(label)
            (h,) = predictor.run(None, {"label": np.array(label), "h": h})
    return labels


def test_greedy_search(backend, tmp_path):
    texts = {"encoder": ENCODER, "predictor": PREDICTOR, "joiner": JOINER}
    paths = [save_text(tmp_path / f"{name}.onnx", text) for name, text in texts.items()]
    graph = df.Graph()
    graph.output("labels", search(*map(df.load_onnx, paths), graph.input("x", (1, 3, "time"))))
    program, random = df.compile(graph, backend), np.random.default_rng(1)
    clips = [random.standard_normal((1, 3, time), np.float32) for time in (23, 1, 8)]
    expected = [by_hand(*map(session, paths), clip) for clip in clips]
    assert [each.tolist() for each in program.run_static({"x": clips})["labels"]] == expected
    assert 0 < len(expected[0]) < 12 * MOST_PER_FRAME  # it both emits and passes
    if backend == "native":
        assert set(program.report().unfused) == {"while_loop", "while_loop/body/cond"}
