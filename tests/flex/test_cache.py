"""The cache of compiled libraries. A small C++ file stands in for a score function."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from flash_attn import flex_attention
from flash_attn._dispatch import library
from flash_attn._kernels import headers, on_demand
from flash_attn._kernels.on_demand import Recipe, Source, library_for

pytestmark = pytest.mark.native

SOURCE = Source("answer.cpp", 'extern "C" int answer() { return ANSWER; }\n', ["c++", "-fPIC", "-DANSWER=42"])
RECIPE = Recipe("an answer", [SOURCE], [], library.PATH)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache's $(name): odd"
    monkeypatch.setenv("FLASH_ATTN_CACHE_DIR", str(folder))
    return folder / "score_functions"


def test_eight_callers_compile_once_and_damage_costs_one_recompilation(cache, capsys):
    with ThreadPoolExecutor(8) as pool:  # The lock is the system's, which treats threads as it does processes.
        (entry,) = set(pool.map(library_for, [RECIPE] * 8))
    assert capsys.readouterr().err.count("compiling an answer") == 1
    sound = entry.read_bytes()
    for damaged in (b"", sound[: len(sound) // 2], sound[:999] + bytes([sound[999] ^ 1]) + sound[1000:]):
        entry.write_bytes(damaged)
        assert not on_demand._is_sound(entry)
    assert ctypes.CDLL(str(library_for(RECIPE))).answer() == 42
    assert capsys.readouterr().err.count("compiling an answer") == 1
    assert {path.suffix for path in cache.iterdir()} <= {".so", ".lock"}


@pytest.mark.slow
def test_a_killed_compilation_costs_only_a_recompilation(cache):
    script = "from tests.flex.test_cache import *; library_for(RECIPE)"
    process = subprocess.Popen([sys.executable, "-c", script], start_new_session=True)
    while not list(cache.glob("*.build.*/compiler")):
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert ctypes.CDLL(str(library_for(RECIPE))).answer() == 42
    assert not list(cache.glob("*.build.*"))


def test_the_key_covers_the_source_the_flags_the_compiler_and_the_headers(monkeypatch, tmp_path):
    sources = SOURCE, replace(SOURCE, text=SOURCE.text + "\n"), replace(SOURCE, command=[*SOURCE.command, "-O2"])
    keys = [replace(RECIPE, sources=[source]).key() for source in sources]
    monkeypatch.setattr(on_demand, "_version", lambda compiler: b"another release")
    keys.append(RECIPE.key())
    (tmp_path / "csrc" / "core").mkdir(parents=True)
    (tmp_path / "csrc" / "core" / "problem.h").write_text("// Other headers.\n")
    monkeypatch.setattr(headers, "HEADERS", tmp_path)
    assert len({*keys, RECIPE.key()}) == 5


def test_a_missing_compiler_gives_the_remedy(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    q = torch.randn(1, 1, 8, 8)
    with pytest.raises(RuntimeError, match=r"compiles a score_mod.*'no-such-compiler' was not found; install g\+\+"):
        flex_attention(q, q, q, lambda score, b, h, q, k: -score - b)
    assert not cache.exists()
    assert flex_attention(q, q, q).isfinite().all()


def test_an_op_library_from_other_sources_is_refused(cache, monkeypatch):
    monkeypatch.setattr(library, "build_record", lambda: {"interface": "of an earlier revision"})
    q = torch.randn(1, 1, 8, 8)
    with pytest.raises(RuntimeError, match="was built from other sources"):
        flex_attention(q, q, q, lambda score, b, h, q, k: -score - h)
