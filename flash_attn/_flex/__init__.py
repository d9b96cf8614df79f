"""flex_attention: block masks, and the user's mask and score functions. docs/flex.md explains the design."""
