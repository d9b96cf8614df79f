"""Runs GPU kernels on the CPU: AMD's machine code, or NVIDIA's PTX."""
