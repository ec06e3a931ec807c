"""Branches and loops: nodes that own subgraphs."""
