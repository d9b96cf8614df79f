"""Packaging. The metadata is in pyproject.toml, and the build's logic in tools/build_support."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools.build_support.commands import setup_arguments

setup(license="BSD-3-Clause", **setup_arguments())
