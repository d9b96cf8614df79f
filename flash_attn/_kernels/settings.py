"""A build's error type, and its switches in the environment."""

import os


class BuildError(Exception):
    """A failure whose message tells the user what to do."""


def switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise BuildError(f"{variable} is {value!r}; allowed: 0 or 1")
    return value == "1"
