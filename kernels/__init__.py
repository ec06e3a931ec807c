"""Arithmetic: NumPy kernels, and a compiler from a small instruction set to machine code."""
