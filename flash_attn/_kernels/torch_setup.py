"""What `torch.utils.cpp_extension` says about compiling against the installed torch."""

from dataclasses import dataclass

from .settings import BuildError

OLDEST_TORCH = (2, 10)
STABLE_ABI_TARGET = f"0x{OLDEST_TORCH[0]:02x}{OLDEST_TORCH[1]:02x}000000000000"


@dataclass(frozen=True)
class TorchSetup:
    version: str
    vendor: str  # "cpu", "cuda" or "hip".
    hip_version: str | None
    include_dir: str
    library_dirs: list[str]
    hip_flags: list[str]


def ask_torch() -> TorchSetup:
    import torch
    from torch.utils import cpp_extension

    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        raise BuildError(f"torch {torch.__version__} is too old; run `pip install 'torch>=2.10'` first")
    return TorchSetup(
        version=str(torch.__version__),
        vendor="hip" if torch.version.hip else "cuda" if torch.version.cuda else "cpu",
        hip_version=torch.version.hip,
        include_dir=cpp_extension.include_paths()[0],
        library_dirs=cpp_extension.library_paths(),
        hip_flags=[*cpp_extension.COMMON_HIP_FLAGS],
    )
