"""The back end that makes machine code, through LLVM."""
