import json
import os
import time
import weakref
from dataclasses import replace

import pytest
import torch

from flash_attn._bench import fused, peers
from flash_attn._bench.case import Case
from flash_attn._bench.contest import ContestRow
from flash_attn._bench.meters import Meter, meter_for
from flash_attn._bench.race import Result, Settings, Task, race
from flash_attn._bench.report import Report
from flash_attn._bench.suites import SUITES, Row
from flash_attn._bench.worker import Worker, WorkerLost, describe_device
from flash_attn._cli import main

SETTINGS = Settings(torch.device("cpu"), torch.bfloat16, ("sdpa",), rounds=1, calls=1)
SMALL = Case(2, 96, 96, 4, 2, 32, causal=True)
DECODE = replace(SMALL, seqlen_q=1, decode=True)


def run(case, backward=False, settings=SETTINGS):
    return race(Task("test", "bytes" if case.decode else "flops", Row(case), backward), settings, Meter())


def test_work_is_counted_by_the_usual_convention():
    full = Case(2, 1024, 1024, 16, 4, 128)
    assert full.flops(backward=False) == 4 * 2 * 16 * 1024**2 * 128
    causal = replace(full, causal=True)
    assert causal.flops(backward=True) == 2.5 * full.flops(backward=False) / 2
    assert replace(causal, lengths=(1024, 1024)).flops(False) == causal.flops(False)
    visible = sum(min(query + 1, 256) for query in range(1024))
    assert replace(causal, window=256).flops(False) == pytest.approx(4 * 2 * 16 * 128 * visible, rel=1e-2)
    assert full.cache_bytes(torch.bfloat16) == 2 * replace(full, fp8_cache=True).cache_bytes(torch.bfloat16) == 2**22


def test_the_gpu_grid_has_32768_tokens_and_2048_channels():
    cases = [row.case for row in SUITES["grid"].rows(True)]
    assert len(set(cases)) == 18
    assert {(case.batch * case.seqlen_q, case.heads * case.head_dim) for case in cases} == {(32768, 2048)}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "feature",
    [
        {},
        {"seqlen_k": 50},
        {"lengths": (96, 7)},
        {"window": 10},
        {"softcap": 1.5},
        {"alibi": True},
        {"dropout": 0.1, "seqlen_q": 256, "seqlen_k": 256},
        {"deterministic": True},
    ],
    ids=str,
)
def test_training_cases_pass_their_check(feature, backward):
    torch.manual_seed(0)
    results = run(replace(SMALL, **feature), backward)
    assert results["ours"].status == "ok" and results["ours"].rate > 0
    assert results["sdpa"].status == ("refused" if feature else "ok")


@pytest.mark.parametrize("feature", [{}, {"page_size": 16}, {"seqlen_q": 4}, {"fp8_cache": True}], ids=str)
def test_decode_cases_pass_their_check(feature):
    assert run(replace(DECODE, **feature))["ours"].status == "ok"


@pytest.mark.parametrize(
    ("precision", "backward", "least_error"),
    [
        ("fp8_inputs", False, 0),
        ("fp8", False, 0.02),
        ("fp8", True, 0.02),
        ("sage", False, 0.01),
        ("sage_mxfp4", False, 0.08),
    ],
)
def test_low_precision_cases_pass_their_check(precision, backward, least_error):
    results = run(replace(SMALL, head_dim=64, precision=precision), backward)
    assert results["ours"].status == "ok" and results["ours"].error > least_error
    assert results["sdpa"].reason == f"does not take {precision}"


def test_products_that_a_card_lacks_are_a_refusal(monkeypatch):
    monkeypatch.setattr("flash_attn._bench.case.arch_of", lambda device: "gfx90a")
    ours = run(replace(SMALL, precision="fp8"))["ours"]
    assert ours.status == "refused" and "no FP8 products" in ours.reason


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fault", ["no mask", "nan"])
def test_a_wrong_result_is_not_timed(monkeypatch, fault, backward):
    def faulty(inputs):
        scale = torch.ones(2, 96, 4, 1, dtype=torch.bfloat16)
        scale[0, 5, 3] = torch.nan if fault == "nan" else 1  # Outside the sampled slices.
        attend = peers.flash_attn.flash_attn_func
        return peers.Call(lambda: attend(inputs.q, inputs.k, inputs.v, causal=fault != "no mask") * scale)

    monkeypatch.setitem(peers.PEERS, "ours", peers.Peer(faulty, ("cpu",)))
    results = run(SMALL, backward)
    assert (results["ours"].status, results["ours"].seconds, results["sdpa"].status) == ("wrong", None, "ok")


def test_the_table_has_geometric_means_and_marks_an_incomplete_one(tmp_path):
    def entry(ours, peer):
        results = {
            "ours": Result(seconds=1 / ours, rate=ours * 1e12),
            "cudnn": Result(seconds=1 / peer, rate=peer * 1e12),
        }
        return Task("grid", "flops", Row(SMALL), False), results

    environment = {"device": "card", "dtype": "bf16", "torch": "2", "variables": {}}
    report = Report(True, environment, {"flops": 800e12}, [entry(200, 100), entry(800, 100)])
    assert report.text().splitlines()[-1].split() == ["geometric", "mean", "400", "100", "4.00x"]
    report.entries.append((report.entries[0][0], {"ours": Result("failed", "the process crashed")}))
    assert "4.00x*" in report.text() and "ours failed: the process crashed" in report.text()
    assert not report.passed()
    pytest.importorskip("matplotlib")
    report.write_plot(tmp_path / "plot.svg")
    assert "cudnn" in (tmp_path / "plot.svg").read_text()


def report_below_16_bits(*rows):
    """Each row is a precision and our rate in it, or None where it is refused. The 16-bit call's rate is 100."""

    def entry(precision, rate):
        ours = Result(seconds=1 / rate, rate=rate * 1e12) if rate else Result("refused", "no such products")
        task = Task("low-precision", "flops", Row(replace(SMALL, precision=precision), precision, SMALL), False)
        return task, {"ours": ours, "ours/plain": Result(seconds=1 / 100, rate=100e12)}

    environment = {"device": "card", "dtype": "bf16", "torch": "2", "variables": {}}
    return Report(True, environment, {}, [entry(*row) for row in rows])


def test_each_precision_has_a_mean_of_its_own():
    report = report_below_16_bits(("fp8", 100), ("fp8", 400), ("sage", 300), ("sage", 300), ("fp8_inputs", 900))
    means = [line.split()[2:] for line in report.text().splitlines() if line.startswith("geometric mean")]
    assert means == [["fp8", "200", "100", "2.00x"], ["sage", "300", "100", "3.00x"]]


def test_a_run_in_which_only_baselines_ran_has_not_passed():
    assert not report_below_16_bits(("sage_mxfp4", None)).passed()
    assert report_below_16_bits(("sage_mxfp4", None), ("sage", 150)).passed()


def crash(settings, meter):
    os._exit(1)


def hang(settings, meter):
    time.sleep(600)


def test_the_worker_outlives_a_crash_and_a_hang():
    worker = Worker(SETTINGS, timeout=60)
    try:
        with pytest.raises(WorkerLost, match="crashed"):
            worker.call(crash)
        assert "threads" in worker.call(describe_device)
        worker.timeout = 0.2
        with pytest.raises(WorkerLost, match="no result in 0.2 s"):
            worker.call(hang)
    finally:
        worker.stop()


def test_a_rest_comes_before_each_turn_and_is_not_timed(monkeypatch):
    meter, events = Meter(), []
    monkeypatch.setattr(meter, "rest", events.append)
    monkeypatch.setattr(meter, "time", lambda work: events.append("call") or (lambda: 1.0))
    task = Task("grid", "flops", Row(Case(1, 8, 8, 1, 1, 32)), backward=False)
    results = race(task, replace(SETTINGS, rounds=2, calls=3, rest_ms=7), meter)
    assert events == [7, "call", "call", "call"] * 4
    assert {result.seconds for result in results.values()} == {1.0}


@pytest.mark.gpu
def test_a_graph_keeps_the_tensors_that_it_reads():
    source = torch.ones(8, device="cuda")
    alive, replay = weakref.ref(source), meter_for(source.device).graphed(source.clone)
    del source
    replay()
    assert alive() is not None


def test_a_failing_shape_does_not_lose_the_others(tmp_path, capsys):
    path = tmp_path / "results.json"
    arguments = "bench --device cpu --dtype fp32 --rounds 1 --pass forward --causal --shape 1x8x1x1024 1x64x4:2x32"
    assert main([*arguments.split(), "--json", str(path)]) == 1
    too_wide, fine = (row["results"] for row in json.loads(path.read_text())["rows"])
    assert too_wide["ours"]["status"] == "failed" and "512" in too_wide["ours"]["reason"]
    assert fine["ours"]["error"] < 1e-5 and fine["sdpa"]["seconds"] > 0
    assert "1x64x4:2x32 causal" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 4x4096", "BATCHxLENGTH"),
        ("--shape 1x0x1x64", "'0' is not a positive"),
        ("--shape 1x8x6:4x64", "do not divide"),
        ("--causal", "apply to --shape"),
        ("--shape 1x1:8x1x64 --decode --precision fp8", "does not apply to --decode"),
        ("--rest 0.5", "not a positive whole number"),
        ("--head-dim 5", "no case"),
        ("--match (", "not a regular expression"),
        ("--peers cudnn", "not present"),
        ("--json /no/such/folder/results.json", "cannot write"),
        ("--plot plot.txt", "must end in"),
        ("--device cuda:99", "there is no cuda:99"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--device", "cpu", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("op", fused.OPS)
def test_fused_ops_pass_their_check_and_a_wrong_one_fails_it(op, backward, monkeypatch):
    monkeypatch.setattr(fused, "CHECKED_AT_ONCE", 1000)
    task = Task("fused", "bytes", ContestRow(fused.FusedCase(op, 96, 40)), backward)
    assert [result.status for result in race(task, SETTINGS, Meter()).values()] == ["ok", "ok"]
    right = fused.OPS[op]
    monkeypatch.setitem(fused.OPS, op, replace(right, ours=lambda *inputs: [1.1 * x for x in right.ours(*inputs)]))
    assert race(task, SETTINGS, Meter())["ours"].status == "wrong"


@pytest.mark.parametrize(
    ("op", "backward", "bytes_per_element"),
    [
        ("cross-entropy", False, 2),
        ("cross-entropy", True, 4),
        ("RMS norm, fp32 residual", True, 16),
        ("merge", True, 10),
    ],
)
def test_fused_ops_count_the_bytes_that_must_move(op, backward, bytes_per_element):
    inputs = fused.FusedInputs(fused.FusedCase(op, 128, 1024), torch.bfloat16, SETTINGS.device, backward)
    moved = inputs.moved_bytes(inputs.work(inputs.op.ours)())
    assert moved == pytest.approx(128 * 1024 * bytes_per_element, rel=0.01)
