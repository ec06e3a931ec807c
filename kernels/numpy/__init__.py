"""Array functions that NumPy lacks. With NumPy's own, they are the kernels of the plain path."""
