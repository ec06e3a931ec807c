"""Checks for a user's own graph. They load on first use, since pytest imports the plugin."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
