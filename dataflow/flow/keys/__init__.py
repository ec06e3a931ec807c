"""`keyed`: a function of values with a state for each key.

building.py   the call, and its operator
table.py      which keys there are, when they go quiet, and how their states are stored
lanes.py      the behavior for a function that is one region: a key is a lane of its calls
queueing.py   the behavior for any other: a key's tokens queue for their turn on a network
networks.py   those networks, which a key borrows while it has work
"""
