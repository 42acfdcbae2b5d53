"""The compiler: a reduction of an elementwise op over broadcast operands, with no cube in memory.

`recording` notes what an op and its backward call, and torch traces and decomposes that. `lowering` makes
an `expression` of the graph, and `program` cuts it at its reductions. Given tensors, `dispatch` makes each
step a `problem`, which goes to `cpu` (LLVM), `cuda` (Triton) or `tiles` (plain torch). `ops` and
`formula` keep an op's programs, and `derivatives` connects them to autograd.
"""

import os

FIRST_PROCESS = os.getpid()  # taken here, since the kernels may first be imported after a fork
