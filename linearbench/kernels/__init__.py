"""y[b, o] = reduce over k of op(x[b, k], weight[o, k]), with no batch x out x in tensor.

op -> `tracing` -> `program` -> `lowering` -> `cpu` or `cuda` kernels, or else `tiles`.
`operators` picks among those, and `derivatives` connects them to autograd.
"""

import os

FIRST_PROCESS = os.getpid()  # taken here, since the kernels may first be imported after a fork
