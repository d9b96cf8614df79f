"""What is known about the kernels before a call: architectures, instances and tuning."""
