"""Reads checkpoints in the Hugging Face layout."""

import json
from pathlib import Path

import torch
from torch import Tensor

# Pickles come first because they keep the tied weights that safetensors files omit.
_ENTRY_FILES = "pytorch_model.bin", "pytorch_model.bin.index.json", "model.safetensors", "model.safetensors.index.json"


def _find(model_name: str | Path, filename: str) -> Path | None:
    if Path(model_name).is_dir():
        path = Path(model_name, filename)
        return path if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(str(model_name), filename))
    except errors.EntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise OSError(f"model_name is {model_name!r}, which is neither a folder nor a model on the Hub") from error


def _weight_files(model_name: str | Path) -> list[Path]:
    entry = next(filter(None, (_find(model_name, name) for name in _ENTRY_FILES)), None)
    if entry is None:
        raise OSError(f"model_name is {model_name!r}, where none of {', '.join(_ENTRY_FILES)} was found")
    if entry.suffix != ".json":
        return [entry]
    shards = []
    for name in sorted(set(json.loads(entry.read_text())["weight_map"].values())):
        if (shard := _find(model_name, name)) is None:
            raise OSError(f"model_name is {model_name!r}, which lacks the shard {name}")
        shards.append(shard)
    return shards


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        return torch.load(path, map_location="cpu", weights_only=True)
    from safetensors.torch import load_file

    return load_file(path)


def state_dict_from_pretrained(
    model_name: str | Path, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The weights in a folder, or of a model on the Hugging Face Hub. `dtype` applies to floating-point tensors."""
    return {
        name: tensor.to(dtype=dtype if tensor.is_floating_point() else None).to(device=device)
        for path in _weight_files(model_name)
        for name, tensor in _read(path).items()
    }
