"""`keyed`: a function of values, with a state for each key.

`building.py` has the call and its operator, `table.py` the keys, and `storage.py` their snapshots.
A function that is one region runs in `lanes.py`, where a key is a lane of its calls. Any other runs
in `queueing.py`, where a key's tokens queue for their turn on one of the `networks.py`.
"""
