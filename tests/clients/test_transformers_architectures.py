"""Every architecture of text, pictures or sound is right under register_with_transformers(), or is refused.

A refusal shows as an expected failure, and an architecture that eager attention cannot run at this size as a skip.
"""

import contextlib

import pytest
import torch

import flash_attn

pytest.importorskip("transformers")
from tests.clients.architectures import KINDS, build, scenario_choices, small_configs  # noqa: E402

pytestmark = [pytest.mark.native, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def eager_results(kind, family):
    """A small configuration, its scenarios, and eager attention's result in each that the architecture can run."""
    reason = "no scenario runs"
    for make_config in small_configs(family):
        try:
            config = make_config()
            model = build(kind, config, "eager")
            choices = scenario_choices(kind, model)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"[:200]
            continue
        for scenarios in choices:
            results = {}
            for name, run in scenarios.items():
                with contextlib.suppress(Exception):
                    results[name] = run(model)
                if not results:
                    break
            else:
                return config, scenarios, results
    pytest.skip(f"{family} does not run from a small configuration: {reason}")


@pytest.mark.parametrize(("kind", "family"), [(kind, family) for kind in KINDS for family in KINDS[kind][0]])
@torch.no_grad()
def test_an_architecture_is_right_or_refused(kind, family):
    config, scenarios, expected = eager_results(kind, family)
    name = flash_attn.register_with_transformers()
    try:
        model = build(kind, config, name)
    except (KeyError, ValueError) as error:
        assert name in str(error)
        pytest.xfail(f"transformers refuses the name: {error!r}")
    refusals = {}
    for scenario, truth in expected.items():
        try:
            actual = scenarios[scenario](model)
        except RuntimeError as error:
            refused = isinstance(error, NotImplementedError) or "has head size" in str(error)
            assert refused and "flash_attn" in str(error)
            refusals[scenario] = str(error)
            continue
        if scenario.endswith(("left", "right")) and (actual - truth).norm() > 1e-4 * truth.norm():
            # Eager attention gives a token that sees no key the mean of all values, later ones too, and a recurrent
            # layer may carry that on. SDPA gives it zeros.
            truth = scenarios[scenario](build(kind, config, "sdpa"))
        assert (actual - truth).norm() <= 1e-4 * truth.norm(), scenario
    if refusals:
        pytest.xfail(f"refused in {', '.join(refusals)}: {next(iter(refusals.values()))}")
