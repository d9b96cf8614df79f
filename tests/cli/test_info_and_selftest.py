import pytest

from flash_attn import flash_attn_with_kvcache
from flash_attn._cli import main, scenarios

QUICK_SELFTEST = ["selftest", "--device", "cpu", "--dtype", "bf16", "--head-dim", "32"]


@pytest.mark.parametrize("card", ["gfx942:sramecc+:xnack-", "mi300x"])
def test_info_names_the_kernels_of_another_architecture(capsys, card):
    assert main(["info", "--arch", card, "--shape", "2x4096x8x128"]) == 0
    output = capsys.readouterr().out
    assert "revision" in output and "gfx942_forward_bf16_d128" in output


def test_info_refuses_an_unknown_card_and_names_those_that_work(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["info", "--arch", "mi100"])
    message = capsys.readouterr().err
    assert "no kernels for mi100" in message and "MI300X" in message


def test_info_gives_the_reason_for_no_kernel(capsys):
    assert main(["info", "--arch", "sm90", "--dtype", "fp32"]) == 0
    assert "no kernel: q has dtype float32" in capsys.readouterr().out


def test_selftest_passes(capsys):
    assert main(QUICK_SELFTEST) == 0
    assert f"{len(scenarios.SCENARIOS)} passed, 0 failed" in capsys.readouterr().out


def test_selftest_reports_a_wrong_result(monkeypatch, capsys):
    def one_wrong_head(*arguments, **options):
        out, lse = flash_attn_with_kvcache(*arguments, **options)
        out[-1, -1, -1] = 0
        return out, lse

    monkeypatch.setattr(scenarios, "flash_attn_with_kvcache", one_wrong_head)
    assert main(QUICK_SELFTEST) == 1
    output = capsys.readouterr().out
    assert "FAILED: decode, pages, head size 32" in output and "FAILED: causal" not in output


def test_selftest_fails_when_nothing_could_run(capsys):
    assert main(["selftest", "--device", "cpu", "--head-dim", "600"]) == 1
    assert "Skipped: the head size is 600" in capsys.readouterr().out
