"""Routes from other libraries to these kernels."""
