"""`export_onnx`: a graph of array nodes as a plain ONNX model."""

from dataflow.onnx.export import varying  # noqa: F401  (it adds its rules to the others)
