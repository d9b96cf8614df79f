"""Upstream's private entry points, which clients call."""
