"""Attention in plain float64 PyTorch, behind the same ops."""
