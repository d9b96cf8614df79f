"""From the public functions to the compiled ops: options, autograd and fake kernels."""
