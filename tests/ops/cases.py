"""The table. Everything in `NATIVE` must run as machine code; `FALLBACK` may stay in NumPy."""

from tests.ops.harness import DTYPES

ALL, FLOATS, INTS = "b i32 i64 f32 f64", "f32 f64", "i32 i64"
NUMBERS, BITS = f"{INTS} {FLOATS}", f"b {INTS}"


def each(template, names, kinds="f32"):
    """The template with each name for `{f}`, and each kind of input for `{x}`."""
    return [
        template.format(f=name, x=kind, dtype=repr(DTYPES[kind]))
        for name in names.split()
        for kind in kinds.split()
    ]


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


UNARY, BINARY = "ops.{f}({x}(37))", "ops.{f}({x}(37), {x}(37))"
EDGES, EDGE_PAIRS = "ops.{f}(edges({dtype}))", "ops.{f}(edges({dtype})[:, None], edges({dtype}))"
ARITHMETIC = "add subtract multiply divide"
ORDER = "maximum minimum equal not_equal less less_equal greater greater_equal"
LOGIC, BITWISE = "logical_and logical_or logical_xor", "bitwise_and bitwise_or bitwise_xor"
EXACT = "negative positive abs absolute square sqrt floor ceil sign relu isnan isfinite"
CURVES = "exp expm1 log log10 log1p tanh sigmoid arctan erf"
FOURIER = [("rfft", ""), ("irfft", ", 2"), ("fft", ", 2"), ("ifft", ", 2")]
FOLDS = "sum prod mean max min any all argmax argmin"

NATIVE = {
    "unary": [
        *each(UNARY, EXACT, NUMBERS),
        *each(UNARY, "identity stop_gradient logical_not zeros_like ones_like shape size", ALL),
        *each(UNARY, "invert", BITS),
        *each(UNARY, "reciprocal rint trunc", FLOATS),
    ],
    "unary edges": [*each(EDGES, f"{EXACT} logical_not", NUMBERS), *each(EDGES, "reciprocal")],
    "curves": [
        *each(UNARY, CURVES),
        *each(EDGES, CURVES),
        *each("ops.{f}({x}())", CURVES),
        *each("ops.{f}({x}(3, 67)[:, ::-2] * 10)", CURVES),
        # Relative accuracy near zero, which an absolute tolerance would hide.
        *each("ops.{f}({x}(37) * 1e-6) * 1e6", "tanh log1p expm1 sin arctan erf"),
        *(f"ops.{f}(f32(99) * {scale})" for f in ("sin", "cos") for scale in (1, 10, 1e5, 1e12)),
        *each("ops.{f}({x}(37) - 40) * 1e18", "exp sigmoid"),
    ],
    "binary": [
        *each(BINARY, ARITHMETIC, NUMBERS),
        *each(BINARY, f"{ORDER} {LOGIC}", ALL),
        *each(BINARY, BITWISE, BITS),
    ],
    "binary edges": each(EDGE_PAIRS, f"{ARITHMETIC} {ORDER} {LOGIC}", "i32 i64 f32 f64"),
    "division edges": [
        *each(EDGE_PAIRS, "floor_divide remainder", INTS),
        *each(BINARY, "floor_divide remainder", INTS),
        *(
            f"(i64(37) * 3**37 + i64(37)) {f} (i64(37) * 7**{n} + 1)"
            for f in ("//", "%")
            for n in (0, 3, 20)
        ),
    ],
    "run-time indices": [
        "f32(7, 3)[i64(4) % 14 - 7], ops.take(f32(3, 7), i32() % 7, 1)",
        *(
            f"scatter(f32(5, 3), {rows}, f32(4, 3), {combine!r})"
            for rows in ("i64(4) % 10 - 5", "np.array([1, -1, 1, 0])")
            for combine in (None, "add", "maximum")
        ),
    ],
    "broadcasting": [
        *(f"f32({size}) * f32({size}) + 1" for size in (0, 1, 2, 7, 8, 9, 15, 16, 17, 65, 577)),
        *lines("""
            f32() + f32()
            f32() - f32(19)
            f32(3, 1) * f32(1, 19)
            f32(2, 1, 5) / f32(3, 1)
            f32(0, 3) + f32(3)
            f32(5, 3).T + f32(3, 5)
            f32(4, 19)[::-1, ::-1] - f32(19)
            f32(2, 3, 17) + w(3, 1)
            f64(3, 1) > f32(17)
            b(3, 1) & b(33)
        """),
    ],
    "promotion": [
        *(f"{x}(19) + {y}(19)" for x in ALL.split() for y in NUMBERS.split()),
        *(f"{x}(19) < {y}(19)" for x in ALL.split() for y in ALL.split()),
        *each("{x}(19) {f} 2", "+ / ==", ALL),
        *each("0.5 {f} {x}(19)", "- * >", NUMBERS),
        "i32(19) < 2**40",
        "f32(19) * np.float64(0.1)",
        "f64(19) * 0.1",
    ],
    "casts": [
        *(f"{x}(37).astype({to!r})" for x in ALL.split() for to in DTYPES.values()),
        *each("ops.astype(edges({dtype}), '{f}')", "bool float32 float64", NUMBERS),
        "ops.astype(edges('int64'), 'int32')",
        "ops.zeros_like(f32(2, 3), 'int32'), ops.ones_like(i64(), 'bool')",
    ],
    "choices": [
        *each("ops.{f}(b(3, 1), {x}(19), {x}(3, 19))", "where", ALL),
        *each("ops.{f}({x}(19), -1, 2)", "clip", NUMBERS),
        *(f"f32(19) ** {n}" for n in (0, 1, 2, 3, 8, -1, -2, 0.5)),
        *(f"edges() ** {n}" for n in (0, 2, 3, -1, 0.5, 0.3, -0.7, 9, 10)),
        "edges()[:, None] ** edges(), 2 ** f32(19), f32(19) ** f32(19)",
        *lines("""
            ops.where(f32(19) > 0, f32(19), 0)
            ops.where(edges(), 1, i32())
            ops.where(b(), i32(5), f32(5))
            ops.clip(edges(), -1, 1)
            ops.clip(f32(3, 19), f32(19), f32(3, 1))
            ops.clip(f32(19), 0), ops.clip(f32(19), max=0), ops.clip(f32(19))
            ops.power(i32(19), 3), ops.power(f64(), np.full(3, 2.0))
        """),
    ],
    "syntax": [
        *each("{x}(5) {f} {x}(5), 2 {f} {x}(5), w(5) {f} {x}(5)", "+ - * / < <= > >= == !="),
        *each("{x}(5) {f} {x}(5), 6 {f} {x}(5)", "& | ^", "i32"),
        *each("{x}(3, 5).{f}(), {x}(3, 5).{f}(1, keepdims=True)", "sum mean max min"),
        *lines("""
            -f32(5), +f32(5), abs(f32(5)), ~b(5), ~i64(5)
            np.exp(f32(5)), np.maximum(f32(5), 0)
            f32(2, 3, 4).T, f32(2, 3, 4).transpose(1, 0, 2), f32(2, 3, 4).transpose((2, 0, 1))
            f32(2, 6).reshape(3, 4), f32(2, 6).reshape((-1, 2)), f32(1, 6, 1).squeeze()
        """),
    ],
    "reductions": each("ops.{f}({x}(3, 19), 1)", FOLDS, ALL),
    "reduction axes": [
        *each("ops.{f}({x}(3, 5, 7), 0, keepdims=True)", FOLDS),
        *each("ops.{f}({x}(3, 37)[::-1, ::-1])", FOLDS),
        *each("ops.{f}({x}())", FOLDS),
        *each("ops.{f}({x}(0, 3), 1)", FOLDS),
        *each("ops.{f}({x}(0, 3), 0)", "sum prod any all"),
        *each("ops.{f}({x}(3, 5, 7), (0, -1))", "sum prod mean max min any all"),
        *each("ops.{f}({x}(3, 5), ())", "sum max any"),
        *each("ops.{f}({x}(2, 101), -1)", "sum mean max argmin", "i32 f32 f64"),
        *each("ops.{f}(edges()[:9])", "max min argmax argmin any all"),
        *each("ops.{f}(edges()[:, None] + w(37), 0)", "max min"),
    ],
    "softmax": lines("""
        ops.softmax(f32(37))
        ops.softmax(f32(3, 37) * 100)
        ops.softmax(f32(3, 5, 7), 1), ops.softmax(f32(3, 5, 7), (0, 2))
        ops.softmax(f32(3, 5), None), ops.softmax(f32(3, 1)), ops.softmax(f32(3, 0))
        ops.softmax(ops.where(w(19) > 0, f32(19), -np.inf))
    """),
    "views": [
        *each("ops.{f}({x}(5, 19))", "transpose flip", ALL),
        *lines("""
            ops.reshape(f32(2, 3, 4), (4, -1)), ops.reshape(f32(1), ()), ops.reshape(f32(), 1)
            ops.reshape(f32(4, 6).T, (3, 8)), ops.reshape(f32(0, 3), (3, 0))
            ops.squeeze(f32(1, 3, 1)), ops.squeeze(f32(1, 3, 1), -1)
            ops.expand_dims(f32(3), 0), ops.expand_dims(f32(3), (0, -1))
            ops.transpose(f32(2, 3, 17), (-1, 0, 1)), ops.transpose(f32())
            ops.swapaxes(f32(2, 3, 17), 0, -1), ops.swapaxes(f32(2, 3), 1, 1)
            ops.broadcast_to(f32(3, 1), (2, 3, 17)), ops.broadcast_to(b(), 5)
            ops.flip(f32(3, 37), 1), ops.flip(f32(2, 3, 4), (0, 2)), ops.flip(f32(0))
            ops.shape(f32()), ops.size(f32(0, 3))
        """),
    ],
    "indexing": [
        *(
            f"f32(4, 5, 19)[{index}]"
            for index in lines("""
                1
                -1, -2, -3
                ...
                ()
                ..., 3
                None, 1:3, None, ..., None
                ::-1, ::2, ::-3
                :, 3:1
                -100:100, 4:0:-1, 17:
                [2, 0, 0]
                []
                :, [[0, -1], [3, 2]]
                1, :, [0, 18, 7]
                1, [4, 2], ::-1
                [1, 2], None, 0
                0, ..., [1, 2]
                :, np.int64(2), np.array(3)
                ..., np.arange(57) * 7 % 19
            """)
        ),
        *each("ops.{f}({x}(3, 19), np.arange(37) ** 2 % 19, 1)", "take", ALL),
        "f32()[None], f32()[...]",
        "ops.take(f32(3, 5), [14, -1, 0]), ops.take(f32(3, 5), 1, 0)",
        "ops.take(f32(19, 3)[::-1], np.arange(19) ** 2 % 19, 0)",
    ],
    "joining": [
        *each("ops.{f}([{x}(2, 19), {x}(2, 19)], 1)", "concatenate stack", ALL),
        *each("ops.pad({x}(3, 5), [(1, 2), (7, 13)], '{f}')", "constant reflect edge wrap", ALL),
        *lines("""
            ops.concatenate([f32(3), f32(0), w(2), f32(17)[::-1]])
            ops.concatenate([i32(2, 3), f32(3, 1).T, b(1, 3)], -2)
            ops.concatenate([f32(2, 3), f32()], None), ops.concatenate([f32(0), f32(0)])
            ops.stack([f32(), f32(), w()]), ops.stack([f32(3, 2), f32(2, 3).T], -1)
            ops.split(f32(3, 12), 4, 1)
            ops.split(f32(19), [0, 5, 3, -2, 40])
            ops.pad(f32(5), 2, constant_values=-np.inf)
            ops.pad(i32(2, 3), (0, 1), constant_values=7)
            ops.pad(f32(0), 3), ops.pad(f32(5), 0), ops.pad(f32(1), 2, "reflect")
        """),
    ],
    **{
        f"matmul of {left} and {right}": [
            f"{left}({a}) @ {right}({b})"
            for a, b in [
                ("19", "19"),
                ("67", "67"),
                ("19", "19, 37"),
                ("5, 19", "19"),
                ("1, 1", "1, 1"),
                ("1, 33", "33, 131"),
                ("7, 5", "5, 17"),
                ("2, 3, 5", "5, 9"),
                ("3, 5", "2, 5, 9"),
                ("5", "2, 5, 9"),
                ("2, 1, 3, 5", "3, 5, 18"),
                ("3, 0", "0, 4"),
                ("0, 3", "3, 4"),
            ]
        ]
        + [
            f"{left}(9, 6).T @ {right}(21, 9).T",
            f"{left}(6, 18)[::-1, ::-2] @ {right}(9, 21)[::-1, ::-1]",
        ]
        for left, right in [("f32", "w"), ("w", "f32"), ("f32", "f32")]
    },
    "matmul dtypes": [
        *each("ops.{f}({x}(3, 7), {x}(7, 19))", "matmul", NUMBERS),
        *each("ops.{f}({x}(3, 7), w(7, 19, dtype={dtype}))", "matmul", NUMBERS),
        "i32(3, 7) @ f32(7, 5)",
        "b(3, 7) @ w(7, 5)",
        "edges()[:, None] @ w(1, 19)",
        "f32(3, 7) @ (w(7, 5) @ w(5, 19))",
    ],
    "conv 1-d": lines("""
        ops.conv(f32(1, 1, 9), w(1, 1, 3))
        ops.conv(f32(2, 3, 19), w(5, 3, 3), w(5), pads=[(1, 1)])
        ops.conv(f32(1, 1, 160), w(34, 1, 64), strides=[32])
        ops.conv(f32(1, 5, 4), w(17, 5, 3), w(17), strides=[2], pads=[(1, 1)])
        ops.conv(f32(1, 5, 1), w(17, 5, 3), pads=[(1, 1)])
        ops.conv(f32(1, 3, 19), w(4, 3, 3), dilations=[4], pads=[(8, 0)])
        ops.conv(f32(2, 6, 19), w(9, 2, 2), w(9), groups=3, strides=[3], dilations=[2])
        ops.conv(f32(1, 19, 7), w(19, 1, 3), w(19), groups=19, pads=[(2, 0)])
        ops.conv(f32(1, 4, 9), f32(6, 2, 3), f32(6), groups=2, pads=[(0, 3)])
        ops.conv(w(1, 2, 9), f32(3, 2, 4))
        ops.conv(f32(1, 9, 3).transpose(0, 2, 1)[..., ::-1], w(4, 3, 2))
        ops.conv(f32(0, 3, 9), w(4, 3, 2))
        ops.conv(f64(1, 3, 9), w(4, 3, 2), w(4))
        ops.conv(i32(1, 3, 9), w(4, 3, 2, dtype="int32"), pads=[(1, 1)])
        ops.conv(edges()[None, None], w(2, 1, 1), pads=[(1, 1)])
    """),
    "conv 2-d and 3-d": lines("""
        ops.conv(f32(1, 3, 7, 9), w(5, 3, 3, 3), w(5), pads=[(1, 1), (1, 1)])
        ops.conv(f32(2, 3, 7, 9), w(18, 3, 1, 1))
        ops.conv(f32(1, 2, 9, 11), w(3, 2, 2, 3), strides=[2, 3], pads=[(0, 1), (2, 0)])
        ops.conv(f32(1, 4, 9, 7), w(6, 2, 3, 2), w(6), dilations=[2, 3], groups=2)
        ops.conv(f32(1, 5, 3, 19), w(5, 1, 3, 3), groups=5, pads=[(0, 0), (1, 1)])
        ops.conv(f32(1, 3, 5, 5), w(6, 1, 2, 2), groups=3, strides=[1, 2])
        ops.conv(f32(1, 2, 5, 5), f32(3, 2, 5, 5))
        ops.conv(f32(1, 2, 3, 4, 5), w(3, 2, 2, 2, 2), strides=[1, 2, 1])
    """),
    "fourier": [
        *(
            f"ops.{f}(f32(2, {n}{pair}) / 9)"
            for n in (2, 7, 64, 67, 130, 320, 512)
            for f, pair in FOURIER
        ),
        *(f"ops.{f}(f64(50{pair}), {n})" for n in (1, 9, 135, 256) for f, pair in FOURIER),
        "ops.rfft(f32(8192) / 99)",
    ],
    "linear algebra": lines("""
        ops.solve(f32(3, 3), f32(3)), ops.solve(f64(2, 1, 2, 2), i32(3, 2, 3))
        ops.inv(f64(4, 4)), ops.inv(f32(1, 1)), ops.inv(f32(2, 2)[::-1] * np.eye(2)[::-1])
        ops.cholesky(f32(2, 3, 3) + 9 * np.eye(3, dtype="float32"))
        np.linalg.det(f32(3, 3)), *np.linalg.slogdet(f32(2, 2, 2))
        np.linalg.det(f64(2) * [[1], [0]])
        ops.norm(f32(3, 2)), ops.norm(i32(3, 2), 1), ops.norm(f64(3, 2), np.inf, 0, True)
    """),
    "einsum": lines("""
        ops.einsum("ij,kj->ik", f32(3, 5), f32(4, 5)), ops.einsum("ii", i32(3, 3))
        ops.einsum("...ij,...j", f32(2, 1, 3, 5), f64(4, 5)), ops.einsum("ba", f32(2, 3))
        ops.einsum("i,ij,j", f32(3), w(3, 5), f32(5))
        ops.einsum("bi,bj->jbi", f32(2, 3), f32(2, 4))
        ops.einsum("iji,j->ij", f32(3, 2, 3), f32(2)), ops.einsum("ij,ij->i", f32(3, 1), f32(3, 4))
    """),
    "running totals": lines("""
        ops.cumsum(f32(37)), ops.cumsum(i32(3, 5), 1), ops.cumsum(b(2, 3)), ops.cumsum(f64(0, 2), 0)
        ops.cumprod(f32(3, 5), -2), np.maximum.accumulate(f32(9)), np.minimum.accumulate(i32(9))
    """),
    "angles": [
        "ops.arctan2(edges()[:, None], edges()), ops.arctan2(f64(37), f64(37))",
        *each("edges({dtype})[:, None] {f} w(7), edges({dtype})[:, None] {f} 0", "%", FLOATS),
        "f32(37) // f32(37), np.fmod(f32(37), 0.3), np.hypot(edges()[:, None], edges())",
        *each("ops.{f}({x}(19), abs({x}(19)))", "left_shift right_shift", INTS),
    ],
}

FALLBACK = {
    "large matrices": ["ops.solve(f64(17, 17) + 9 * np.eye(17), f64(17))"],
    "functions": [
        *each(UNARY, "sin cos", NUMBERS),
        *each(UNARY, f"{CURVES} softmax", "i32 f64"),
        *each(UNARY, "absolute square sqrt relu isnan isfinite", "b"),
        *each(BINARY, "add multiply", "b"),
        *each(BINARY, "power", FLOATS),
    ],
    "others": lines("""
        f32(5) // 2, 7 // i32(5), f32(5) % 2, 7 % i32(5), 2 ** f32(5), f32(5) ** 1.5
        ops.tanh(ops.sin(f32(19) * 2) + 1)
        f32(19).astype("float16") * 2, i32(19).astype("int8") + 1
        b(3, 5) @ b(5, 2)
    """),
}
