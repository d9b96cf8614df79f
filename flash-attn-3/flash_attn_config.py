"""The features that a build of FlashAttention-3 may leave out. None is left out here."""

from pprint import pprint

_FEATURES = "BACKWARD SPLIT PAGEDKV APPENDKV LOCAL SOFTCAP PACKGQA FP16 FP8 VARLEN CLUSTER SM8x"
_HEAD_SIZES = "HDIM64 HDIM96 HDIM128 HDIM192 HDIM256"

CONFIG = {
    "build_flags": {
        **{f"FLASHATTENTION_DISABLE_{name}": False for name in f"{_FEATURES} {_HEAD_SIZES}".split()},
        "FLASHATTENTION_ENABLE_VCOLMAJOR": False,
        "FLASH_ATTENTION_DISABLE_HDIMDIFF64": False,
        "FLASH_ATTENTION_DISABLE_HDIMDIFF192": False,
    }
}


def show() -> None:
    pprint(CONFIG)
