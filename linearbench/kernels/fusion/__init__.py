"""Find the cubes in a graph of ATen calls, and hand each one's reductions to the kernels.

A cube is a tensor that broadcasting has made larger than all that it comes from. `reading` follows the graph
with `lazy` values in their place, `axes` lays their dimensions on a problem's four, and `rewriting` puts a
`fused_call` where the reductions were. `backend` connects this to torch.compile.
"""
