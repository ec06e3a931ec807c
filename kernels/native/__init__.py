"""Turns a routine into machine code: `plan` decides, `emit` writes LLVM IR, and `kernel` runs it."""
