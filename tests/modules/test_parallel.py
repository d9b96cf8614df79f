"""The sharded layers, on two gloo ranks."""

import pytest

from tests.clients.test_distributed import torchrun

pytestmark = pytest.mark.native


def test_sharded_layers_agree_with_whole_ones():
    assert torchrun("tests/modules/two_ranks.py").count("all agree") == 2
