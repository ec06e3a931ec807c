"""Gradients through streams, and the optimisers that use them."""

from dataflow.autodiff.gradients import gradients
from dataflow.autodiff.optimizers import SGD, Adam, clip_gradients
from dataflow.autodiff.tape import Tape

__all__ = ["SGD", "Adam", "Tape", "clip_gradients", "gradients"]
