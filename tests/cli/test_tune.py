"""The tuning file and command. What needs a choice of kernels runs on AMD, whose backward has two ways to sum dQ."""

import json
import warnings
from pathlib import Path

import pytest
import torch

import flash_attn
from flash_attn._bench.race import Result
from flash_attn._bench.tuner import lengths_served, winner
from flash_attn._cli import main, tune
from flash_attn._kernels import tuning
from flash_attn._kernels.manifest import all_instances
from flash_attn._kernels.tuning import LONGEST, Choice, Tuning

VERSION_1 = Path(__file__).with_name("tuning_version_1.json")
EXAMPLE = {"gfx942": Tuning("an example", (Choice("gfx942_backward_dq_bf16_d128", True, 513, 2048),))}
TINY = ["tune", "--dtype=bf16", "--head-dim=128", "--length=64", "--tokens=64", "--heads=1", "--rounds=1", "--calls=1"]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_TUNING_FILE", str(tmp_path / "new folder" / "tuning.json"))
    with tuning.choosing():
        yield tuning.path()


@pytest.fixture
def dq_kernel(backend):
    names = backend.require(backward=True, deterministic=True)
    if len(names) < 2:
        pytest.skip("the backward has one way to sum dQ")
    return names[1]


def backward_kernels(backend, **query):
    return [kernel.name for kernel in flash_attn.explain(backend.arch, backward=True, **query).kernels]


def test_a_version_1_file_opens_and_survives_rewriting(file):
    assert tuning.read(VERSION_1) == EXAMPLE
    tuning.write(file, EXAMPLE)
    assert json.loads(file.read_text()) == json.loads(VERSION_1.read_text())


def test_every_kernel_that_a_released_file_may_name_still_exists():
    released = Path(__file__).with_name("released_kernels.txt").read_text().split()
    assert set(released) <= {instance.name for instance in all_instances()}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_opens(tmp_path, encoding):
    (tmp_path / "edited").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert tuning.read(tmp_path / "edited") == EXAMPLE


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("]", "", "cannot be read"),
        ("{", "[" * 5000, "cannot be read"),
        ("flash-attn tuning", "another program's", "not a tuning file"),
        ('"version": 1', '"version": 2', "version 2"),
        ("true", '"yes"', "'causal' is missing, or is no bool"),
        ("513", "4096", "no range of lengths"),
        ("2048", "1" + "0" * 30, "no range of lengths"),
        ('"choices"', '"other"', "'choices' is missing"),
        ("gfx942", "gfx1100", "it is for gfx1100"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_or_foreign_file_is_ignored_with_a_warning(file, old, new, reason):
    file.parent.mkdir()
    file.write_text(VERSION_1.read_text().replace(old, new))
    with pytest.warns(RuntimeWarning, match=reason):
        tuning.load()
    assert tuning.active() == ()


@pytest.mark.parametrize("switched_off", [False, True])
def test_no_file_is_no_fault(file, monkeypatch, switched_off):
    if switched_off:
        tuning.write(file, {"gfx1100": Tuning("", ())})
        monkeypatch.setenv("FLASH_ATTN_TUNING_FILE", "")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tuning.load()
    assert tuning.active() == ()


def test_a_rival_must_be_right_and_clearly_quicker():
    usual = {"ours": Result(seconds=1.0)}
    assert winner(usual | {"a": Result(seconds=0.9), "b": Result(seconds=0.8)}) == "b"
    assert winner(usual | {"a": Result(seconds=0.99), "b": Result("wrong", seconds=0.1)}) is None


def test_the_timed_lengths_share_out_every_length():
    timed = [4096, 256, 1024]
    assert [lengths_served(length, timed) for length in sorted(timed)] == [(0, 512), (513, 2048), (2049, LONGEST)]


@pytest.mark.native
def test_the_cpu_has_nothing_to_tune(file, capsys):
    assert main([*TINY, "--device", "cpu"]) == 0
    assert "Nothing to tune" in capsys.readouterr().out and not file.exists()


def test_the_planner_follows_the_file_within_its_limits(backend, dq_kernel, file):
    tuning.write(file, {backend.arch: Tuning("", (Choice(dq_kernel, True, 513, 2048),))})
    tuning.load()
    for length in (513, 2048):
        assert dq_kernel in backward_kernels(backend, causal=True, seqlen_q=length)
    for other in ({"seqlen_q": 512}, {"seqlen_q": 2049}, {"causal": False}, {"head_dim": 64}, {"dtype": torch.float16}):
        assert len(backward_kernels(backend, **{"causal": True, "seqlen_q": 1024} | other)) == 1


def test_a_file_that_names_an_unbuilt_kernel_is_ignored(backend, dq_kernel, file):
    tuning.write(file, {backend.arch: Tuning("", (Choice(dq_kernel, False), Choice(f"{dq_kernel}\0", True)))})
    with pytest.warns(RuntimeWarning, match="which this build lacks"):
        tuning.load()
    assert dq_kernel not in backward_kernels(backend)


def test_tune_saves_the_winners_and_keeps_other_cards(backend, dq_kernel, file, monkeypatch):
    def slow_usual(results):
        assert results["ours"].seconds > 0
        return winner(results | {"ours": Result(seconds=1e9)})

    monkeypatch.setattr(tune, "winner", slow_usual)
    other_card = {"sm90": Tuning("another card", (Choice("sm90_forward_bf16_d64_short", False),))}
    tuning.write(file, other_card)
    assert main([*TINY, "--device", backend.device]) == 0
    assert tuning.read(file)["sm90"] == other_card["sm90"]
    tuning.load()
    assert all(dq_kernel in backward_kernels(backend, causal=causal) for causal in (False, True))


def test_tune_does_not_overwrite_what_it_cannot_read(backend, dq_kernel, file, capsys):
    file.parent.mkdir()
    file.write_text("notes")
    with pytest.raises(SystemExit, match="2"):
        main([*TINY, "--device", backend.device])
    assert "will not overwrite" in capsys.readouterr().err and file.read_text() == "notes"
