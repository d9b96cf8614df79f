"""An emulator of AMD's CDNA architectures, for testing machine code without the hardware; see docs/emulator.md."""
