"""Files that ask for too much, or point elsewhere."""

import numpy as np
import onnx
import pytest

import dataflow as df
from tests.onnx.models import graph_of, node, port, save_model, save_text

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 2327524\n"
FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def external_model(folder, dims=(2,), **entries):
    folder.mkdir(exist_ok=True)
    nodes, weights = [node("Add", ["x", "w"], ["y"])], {"w": np.float32([0, 0])}
    path = save_model(folder / "m.onnx", nodes, [port("x", [2])], [port("y")], weights)
    model = onnx.load(path)
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.dims[:], weight.data_location = dims, onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    (folder / "w.bin").write_bytes(np.float32([1, 2, 3]).tobytes())
    return path


def test_external_data_beside_the_model(tmp_path):
    model = df.load_onnx(external_model(tmp_path, location="w.bin", offset=4))
    assert model.files == (tmp_path / "m.onnx", tmp_path / "w.bin")
    assert df.compile(graph_of(model)).run_static({"x": [[1, 1]]})["y"][0].tolist() == [3, 4]


def test_external_data_elsewhere_is_refused(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside.bin"
    outside.write_bytes(bytes(8))
    folder.mkdir()
    (folder / "link.bin").symlink_to(outside)
    for location in ("../outside.bin", outside, "link.bin"):
        with pytest.raises(df.GraphError, match="outside the model's folder"):
            df.load_onnx(external_model(folder, location=location))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "cannot read the external data 'gone.bin'"),
        ({"location": "."}, "not a regular file"),
        ({"location": "w.bin", "offset": 8}, "should be 8 bytes"),
        ({"location": "w.bin", "length": 2**50}, "should be 8 bytes"),
        ({"location": "w.bin", "offset": "x"}, "damaged"),
        ({"location": "w.bin", "dims": (2**20, 2**20)}, "past the limit"),
    ],
)
def test_external_data_that_does_not_fit(tmp_path, entries, message):
    with pytest.raises(df.GraphError, match=message):
        df.load_onnx(external_model(tmp_path, **entries))


@pytest.mark.parametrize("name", ["m.onnx", "w.bin"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    path = external_model(tmp_path, location="w.bin")
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(df.GraphError, match="Git LFS pointer.*git lfs pull"):
        df.load_onnx(path)


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(df.GraphError, match="past the limit .* for one file"):
        df.load_onnx(tmp_path / "m.onnx")


def doubling(levels):
    calls = (
        f"F{n}(p) => (q) {{ r = local.F{n + 1}(p) q = local.F{n + 1}(r) }}" for n in range(levels)
    )
    return "{ y = local.F0(x) }" + "".join(FUNCTION + each for each in calls)


def nested(levels):
    inner = nested(levels - 1) if levels else "{ y = Neg(x) }"
    return f"{{ y = If(x) <then_branch = t () => (y) {inner}, else_branch = e () => (x) {{}}> }}"


HUGE = """<int64[3] n = {1, 1000000, 1000000}, int64[6] pads = {0, 0, 0, 0, 0, 9000000000},
    float[3] scales = {1, 1, 1e10}>"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (HUGE + "{ y = ConstantOfShape(n) }", "for one tensor"),
        (HUGE + "{ y = Expand(x, n) }", "for one tensor"),
        (HUGE + "{ y = Tile(x, n) }", "for one tensor"),
        (HUGE + '{ y = Pad<mode = "edge">(x, pads) }', "for one tensor"),
        (HUGE + '{ y = Resize(x, "", scales) }', "for one tensor"),
        ("{ y = MaxPool<kernel_shape = [9000000000], pads = [0, 9000000000]>(x) }", "one tensor"),
        ("{ y = ConvTranspose<strides = [9000000000]>(x, x) }", "for one tensor"),
        (
            "<int64[1] n = {500000000}> { a = ConstantOfShape(n) b = Neg(a) c = Neg(b) d = Neg(c)"
            "  e = Neg(d)  y = Add(e, x) }",
            "its weights take",
        ),
        (doubling(20), "limit of 200,000 nodes"),
        ("{ y = local.F(x) }" + FUNCTION + "F(p) => (q) { q = local.F(p) }", "calls itself"),
        (nested(26), "nest deeper"),
    ],
    ids=lambda text: text[-30:],
)
def test_too_much_is_refused_before_it_is_made(tmp_path, body, message):
    path = save_text(tmp_path / "m.onnx", "m (float[1, 1, 1] x) => (y) " + body)
    with pytest.raises(df.GraphError, match=message):
        graph_of(df.load_onnx(path))


def test_a_huge_state_is_refused(tmp_path):
    text = "m (float[1] x, float[1000000, 1000000] s) => (y, s_out) { y = Neg(x) s_out = Neg(s) }"
    with pytest.raises(df.GraphError, match="port 's' .* past the limit"):
        df.load_onnx(save_text(tmp_path / "m.onnx", text), state="auto")
