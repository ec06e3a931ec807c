"""An ASGI application that serves programs over WebSocket and the KServe v2 protocol."""

from dataflow.server.application import Application
from dataflow.server.settings import Limits, Model

__all__ = ["Application", "Limits", "Model"]
