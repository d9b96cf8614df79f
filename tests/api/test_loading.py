"""What importing says when the installation is wrong."""

import importlib
import importlib.machinery
import re

import pytest
import torch

from flash_attn._dispatch import library


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "PATH", tmp_path / "_ops.so")
    with pytest.raises(ImportError, match=f"{re.escape(str(tmp_path))}/_ops.so is missing"):
        library._load()


def test_a_library_that_does_not_load_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "PATH", tmp_path / "_ops.so")
    library.PATH.write_text("not a library")
    with pytest.raises(ImportError, match="does not load: .*_ops.so"):
        library._load()

    (tmp_path / "_build_info.json").write_text('{"vendor": "hip", "toolkit": "6.4"}')
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(ImportError, match=r"built for AMD \(ROCm\) GPUs, but torch .* is for NVIDIA"):
        library._load()

    monkeypatch.setattr(torch.version, "hip", "7.1.25424")
    with pytest.raises(ImportError, match="built with ROCm 6.4, but torch .* uses ROCm 7.1"):
        library._load()


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.10.0a0+git1234")
    library._require_recent_torch()
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ImportError, match="needs torch 2.10 or later, but torch 2.9.1"):
        library._require_recent_torch()


def test_a_leftover_extension_is_pointed_out(monkeypatch, tmp_path):
    leftover = tmp_path / f"flash_attn_2_cuda{importlib.machinery.EXTENSION_SUFFIXES[0]}"
    leftover.touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(RuntimeWarning, match=re.escape(f"{leftover} is left over")):
        library._warn_of_leftover_extension()


@pytest.mark.parametrize("name", ["flash_attn.cute", "flash_attn.ops.triton.k_activations", "flash_attn_interface"])
def test_what_is_left_out_fails_as_clients_expect(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
