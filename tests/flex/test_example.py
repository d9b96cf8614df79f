"""examples/relative_positions.py."""

import sys

import pytest

from examples import relative_positions


@pytest.mark.native
def test_the_model_learns_the_distance(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["relative_positions.py", "--lag=5", "--steps=60", "--device=cpu"])
    assert relative_positions.main() == 0
    assert "favourite distance: [5, 5]" in capsys.readouterr().out
