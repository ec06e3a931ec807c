from tests.cli.conftest import dataflow, fails, succeeds

__all__ = ["dataflow", "fails", "succeeds"]
