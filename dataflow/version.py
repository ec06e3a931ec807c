"""Stated here, since asking the installed metadata is slow enough to hold up the event loop."""

VERSION = "0.1.0"
