"""ONNX names in node paths."""


def node_name(onnx_name: str) -> str:
    """An ONNX name as one part of a node path: `/encoder/0/Conv` becomes `encoder.0.Conv`."""
    return ".".join(filter(None, str(onnx_name).split("/"))) or "node"
