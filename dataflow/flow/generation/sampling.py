"""From a step's logits to one id.

The logits are divided by the temperature. Top-k keeps the k likeliest ids, and top-p then the
fewest of those whose share of what is left reaches p. Among equal logits, the lower id comes first.
One uniform number then picks from the running sum of the chances, in float64.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.gradient import flat
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import Array, TokenType

ID = TokenType((), np.dtype(np.int64))

_FIRST_NUCLEUS = 256
"""A nucleus is mostly a few ids, and sorting a whole vocabulary takes longer than a small model."""


def _likeliest(logits: Array, count: int) -> Array:
    """So many ids, the likeliest first."""
    least = np.partition(logits, -count)[-count] if count < len(logits) else -np.inf
    ids = np.flatnonzero(logits >= least)
    return ids[np.argsort(-logits[ids], stable=True)[:count]]


def _drawn(logits: Array, best: int, settings: Array, uniform: float) -> int:
    temperature, top_k, top_p = settings.tolist()

    def bounds_of(some: Array) -> Array:
        weights: Array = np.exp((some.astype(np.float64) - float(logits[best])) / temperature)
        return weights.cumsum()

    ids = _likeliest(logits, int(top_k)) if top_k < len(logits) else None
    bounds = bounds_of(logits if ids is None else logits[ids])
    if top_p < 1:
        share, count = top_p * bounds[-1], _FIRST_NUCLEUS
        while ids is None or (bounds[-1] < share and len(ids) < len(logits)):
            ids, count = _likeliest(logits, count), count * 16
            bounds = bounds_of(logits[ids])
        bounds = bounds[: bounds.searchsorted(share) + 1]
    place = int(bounds.searchsorted(uniform * bounds[-1], "right"))
    return place if ids is None else int(ids[place])


def _sample(logits: Any, settings: Array, uniform: Array) -> Array:
    logits = np.asarray(logits)
    if not (logits.ndim and logits.size and logits.dtype.kind in "iuf"):
        raise ValueError(f"expected a row of logits, got {logits.dtype} of shape {logits.shape}")
    logits = logits.reshape(-1, logits.shape[-1])[-1]  # of a node that declares no shape
    logits = logits if logits.dtype.kind == "f" else logits.astype(np.float64)
    best = int(logits.argmax())  # or the first NaN
    if not np.isfinite(top := logits[best]):
        found = "every logit is -inf" if top < 0 else f"the logit of id {best} is "
        raise ValueError(
            f"{found}{'' if top < 0 else 'NaN' if np.isnan(top) else '+inf'}; expected a finite "
            "one, and none that is NaN or +inf; check the model's weights and its further inputs"
        )
    return np.array(
        _drawn(logits, best, settings, float(uniform)) if settings[0] else best, np.int64
    )


def _infer(logits: TokenType, settings: TokenType, uniform: TokenType) -> TokenType:
    if not logits.dims or logits.dtype.kind not in "iuf":
        raise GraphError(f"expected a row of logits, got {logits}")
    return ID


SAMPLE = register(
    Operator("sample_id", ("logits", "settings", "uniform"), _infer, kernel=_sample, gradient=flat)
)
"""`settings` holds the temperature, top-k and top-p."""
