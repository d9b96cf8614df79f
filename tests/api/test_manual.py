"""The manual's examples run, each page's in order."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.native
@pytest.mark.parametrize(
    "page",
    [
        "api.md",
        "flex.md",
        "fused_ops.md",
        "integrations.md",
        "low_precision.md",
        "masks.md",
        "migrating.md",
        "modules.md",
        "v3.md",
        "wide_heads.md",
    ],
)
def test_examples_run(page):
    examples = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert examples
    names = {}
    for example in examples:
        exec(compile(example, page, "exec"), names)
