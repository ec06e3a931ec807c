"""From a routine of instructions to vectorised machine code, through LLVM."""
