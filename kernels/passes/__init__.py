"""Rewrites of the IR. None changes a bit of any result, and none knows a processor."""
