"""`export_onnx`: a graph of array nodes as a plain ONNX model."""
