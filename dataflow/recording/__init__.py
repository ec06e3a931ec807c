"""Observers that write down a stream's run, and the reader of what they write."""
