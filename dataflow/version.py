"""Stated here, since asking the installed metadata is slow enough to hold up the event loop."""

VERSION = "0.2.0"

NUMERICS = 2
"""Raised by each release that rounds some float differently. Recordings carry it."""
