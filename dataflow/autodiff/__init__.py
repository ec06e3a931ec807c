"""Gradients through streams, and the optimisers that use them."""

from dataflow.autodiff.optimizers import SGD, Adam, clip_gradients
from dataflow.autodiff.tape import Tape
from dataflow.autodiff.whole import gradients

__all__ = ["SGD", "Adam", "Tape", "clip_gradients", "gradients"]
