"""Streams: all the mutable state of a running program."""
