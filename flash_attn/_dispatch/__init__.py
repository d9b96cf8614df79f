"""From the public functions to the compiled ops: options, autograd, and the rest of what PyTorch asks of an op."""
