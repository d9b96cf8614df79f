"""An emulator of NVIDIA's PTX, for testing kernels without the hardware; see docs/ptx_emulator.md."""
