"""The top-level flash_attn_interface, under the name that newer clients import."""

from flash_attn_interface import *  # noqa: F403
