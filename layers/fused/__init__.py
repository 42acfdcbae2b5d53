"""The public face of `linearbench.kernels`."""
