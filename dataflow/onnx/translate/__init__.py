"""ONNX operators in terms of `dataflow.ops`. Importing a family registers its translators."""

from dataflow.onnx.translate import (  # noqa: F401
    activations,
    contrib_attention,
    contrib_fused,
    contrib_quantised,
    control,
    convolution,
    elementwise,
    indexing,
    linear,
    loops,
    normalisation,
    pooling,
    quantised,
    random,
    recurrent,
    reductions,
    resize,
    scatter,
    selection,
    sequences,
    shape,
    spectra,
)
from dataflow.onnx.translate.registry import TRANSLATORS
from dataflow.onnx.translate.walk import translate_model

__all__ = ["TRANSLATORS", "translate_model"]
