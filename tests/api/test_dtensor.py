import pytest

from tests.clients.test_distributed import torchrun


@pytest.mark.native
def test_the_training_functions_take_dtensors():
    assert torchrun("tests/api/sharded.py").count("DTensors agree") == 2
