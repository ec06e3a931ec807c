"""From an editable graph to a frozen plan of actors."""
