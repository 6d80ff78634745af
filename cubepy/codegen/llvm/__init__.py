"""What the PTX and CPU back ends share: LLVM IR as text, and the calls into llvmlite."""
