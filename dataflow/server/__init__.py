"""An ASGI application that serves programs over WebSocket and the KServe v2 protocol."""

from dataflow.server.application import Application
from dataflow.server.service import Client
from dataflow.server.settings import Limits, Model

__all__ = ["Application", "Client", "Limits", "Model"]
