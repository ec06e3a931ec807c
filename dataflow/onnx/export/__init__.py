"""`export_onnx`: a graph of array nodes as a plain ONNX model."""

from dataflow.onnx.export import quantised, varying  # noqa: F401  (they add their rules to the others)
