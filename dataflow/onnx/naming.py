"""ONNX names in node paths, and the names by which a model that we exported is known."""

PRODUCER = "dataflow"
STATE_IN, STATE_OUT = ".state_in", ".state_out"
"""The endings of the two ports that a Memorize becomes."""


def node_name(onnx_name: str) -> str:
    """An ONNX name as one part of a node path: `/encoder/0/Conv` becomes `encoder.0.Conv`."""
    return ".".join(filter(None, str(onnx_name).split("/"))) or "node"
