from dataflow.gc_pause import gc_paused as collector_paused

__all__ = ["collector_paused"]
