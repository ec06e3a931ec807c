"""The ONNX importer. Nothing outside this folder knows an opset or a protobuf."""
