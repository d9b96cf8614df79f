"""Build and test tools; not installed with the package.

The build needs `flash_attn._kernels` before there is a library for `flash_attn` to load. So that subpackage is entered
here without its parent, and `from flash_attn._kernels.MODULE import NAME` then does not run flash_attn/__init__.py.
Other forms of import do.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_spec = importlib.machinery.ModuleSpec("flash_attn._kernels", loader=None, is_package=True)
_spec.submodule_search_locations = [str(Path(__file__).resolve().parents[1] / "flash_attn" / "_kernels")]
sys.modules.setdefault(_spec.name, importlib.util.module_from_spec(_spec))
