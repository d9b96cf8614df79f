"""The instructions whose lane layouts could be misunderstood, and the outside code that vouches for each."""

import re

# One card of each generation, whose others have the same layouts.
RDNA = ("gfx1100", "gfx1201")
WMMA = {name: f"v_wmma_f32_16x16x16_{name}" for name in ("f16", "bf16", "fp8_bf8", "bf8_fp8")} | {
    "fp8": "v_wmma_f32_16x16x16_fp8_fp8",
    "bf8": "v_wmma_f32_16x16x16_bf8_bf8",
    "i8": "v_wmma_i32_16x16x16_iu8",
}

# What AMD's assembly forward executes.
BY_ASSEMBLY = {
    "gfx90a": set(),
    "gfx942": {"v_mfma_f32_32x32x8_bf16", "buffer_load_dword lds"},
    "gfx950": {
        "v_mfma_f32_32x32x16_bf16",
        "buffer_load_dwordx4 lds",
        "ds_read_b64_tr_b16",
        "v_permlane16_swap_b32",
        "v_permlane32_swap_b32",
    },
}

# (architecture, type, size, depth): the instruction that Composable Kernel's warp GEMM of that shape executes.
BY_WARP_GEMM = {
    (arch, name, size, depth): f"v_mfma_f32_{size}x{size}x{depth}{suffix}"
    for arch, suffixes, shapes in [
        ("gfx90a", ("f16", "bf16_1k"), [(32, 8), (16, 16)]),
        ("gfx942", ("_f16", "_bf16"), [(32, 8), (16, 16)]),
        ("gfx950", ("_f16", "_bf16"), [(32, 8), (16, 16), (32, 16), (16, 32)]),
    ]
    for name, suffix in zip(("f16", "bf16"), suffixes, strict=True)
    for size, depth in shapes
} | {
    ("gfx942", "fp8", 32, 16): "v_mfma_f32_32x32x16_fp8_fp8",
    ("gfx950", "fp8", 32, 16): "v_mfma_f32_32x32x16_fp8_fp8",
    ("gfx950", "fp8", 32, 64): "v_mfma_f32_32x32x64_f8f6f4",
    ("gfx942", "i8", 32, 16): "v_mfma_i32_32x32x16_i8",
    ("gfx950", "i8", 32, 16): "v_mfma_i32_32x32x16_i8",
    **{(arch, name, 16, 16): WMMA[name] for arch in RDNA for name in ("f16", "bf16", "i8")},
    **{("gfx1201", name, 16, 16): WMMA[name] for name in ("fp8", "bf8", "fp8_bf8", "bf8_fp8")},
}

# The MFMA that Triton chooses on gfx950 for each type.
BY_TRITON = {
    "int8": "v_mfma_i32_32x32x32_i8",
    "e2m1": "v_mfma_scale_f32_32x32x64_f8f6f4 cbsz:4 blgp:4",
    "e4m3": "v_mfma_scale_f32_32x32x64_f8f6f4",
}

# What Triton's attention and sums execute on RDNA, apart from WMMA.
BY_TRITON_ON_RDNA = {"v_permlanex16_b32"}

# What Composable Kernel's older half executes on RDNA.
BY_CLASSIC_CK = {"global_load_tr_b128", "global_load_tr_b64", "v_permlane16_b32"}


def witnessed(arch):
    """gfx950 also has the instructions of gfx942's assembly, with the same meaning."""
    if arch not in BY_ASSEMBLY:
        products = {mnemonic for key, mnemonic in BY_WARP_GEMM.items() if key[0][:5] == arch[:5]}
        return products | BY_TRITON_ON_RDNA | BY_CLASSIC_CK
    further = BY_ASSEMBLY["gfx942"] | set(BY_TRITON.values()) if arch == "gfx950" else set()
    return BY_ASSEMBLY[arch] | further | {mnemonic for key, mnemonic in BY_WARP_GEMM.items() if key[0] == arch}


def layout_instructions(lines):
    """The matrix, transposing, lane-swapping and direct-to-LDS instructions among these, with operand formats."""
    found = set()
    for line in lines:
        mnemonic = re.sub("_e(32|64)$", "", line.text.split()[0])
        if line.text.endswith(" lds"):
            found.add(f"{mnemonic} lds")
        elif re.search("mfma|wmma|_tr_|_load_lds|permlane", mnemonic):
            found.add(" ".join([mnemonic, *re.findall(r"(?:cbsz|blgp):\d", line.text)]))
    return found
