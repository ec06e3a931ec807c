"""The editable graph: typed values, the operators that make them, and names."""
