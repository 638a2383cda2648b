"""The CPU back end: LLVM IR, vector maths, the thread pool and the JIT."""
