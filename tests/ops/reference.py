"""What each operator should give: NumPy's function, or a plain loop where NumPy has none."""

import types

import numpy as np
import scipy.special

from dataflow import ops


def conv(x, weight, bias=None, *, strides=None, pads=None, dilations=None, groups=1):
    filters, depth, *window = weight.shape
    ones = [1] * len(window)
    strides, dilations = np.array(strides or ones), np.array(dilations or ones)
    x = np.pad(x, [(0, 0), (0, 0), *(pads or [(0, 0)] * len(window))])
    space = (np.array(x.shape[2:]) - (np.array(window) - 1) * dilations - 1) // strides + 1
    y = np.zeros((len(x), filters, *space), np.result_type(x, weight))
    group = np.arange(filters) // (filters // groups)
    channels = group[:, None] * depth + np.arange(depth)
    for place in np.ndindex(*space):
        for tap in np.ndindex(*window):
            under = x[..., *(strides * place + dilations * tap)]
            y[..., *place] += (under[:, channels] * weight[..., *tap]).sum(-1)
    return y if bias is None else y + bias.reshape(-1, *ones)


def sigmoid(x):
    return 1 / (1 + 1 / np.exp(x))


def softmax(x, axis=-1):
    if not x.size:
        return np.exp(x)
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def scatter(x, rows, updates, combine):
    y = x.copy()
    for row, update in zip(rows, updates, strict=True):
        y[row] = update if combine is None else getattr(np, combine)(y[row], update)
    return y


def on_pairs(transform):
    def function(x, n=None):
        y = transform(x if transform is np.fft.rfft else x[..., 0] + 1j * x[..., 1], n)
        return (y if transform is np.fft.irfft else np.stack([y.real, y.imag], -1)).astype(x.dtype)

    return function


_OWN = {
    **{name: on_pairs(getattr(np.fft, name)) for name in ("fft", "ifft", "rfft", "irfft")},
    **{name: getattr(np.linalg, name) for name in ("solve", "inv", "cholesky", "norm")},
    "erf": lambda x: scipy.special.erf(x).astype(np.exp(x * 0).dtype),
    "astype": lambda x, dtype: x.astype(dtype),
    "clip": lambda x, min=None, max=None: x if min is max is None else np.clip(x, min, max),
    "conv": conv,
    "identity": lambda x: x,
    "stop_gradient": lambda x: x,
    "relu": lambda x: np.maximum(x, np.zeros_like(x)),
    "shape": lambda x: np.array(x.shape, np.int64),
    "sigmoid": sigmoid,
    "size": lambda x: np.int64(x.size),
    "softmax": softmax,
}
OPS = types.SimpleNamespace(**{name: _OWN.get(name) or getattr(np, name) for name in ops.__all__})
