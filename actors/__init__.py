"""Tokens, channels, actors and the two schedulers. Nothing here knows a tensor or a graph."""
