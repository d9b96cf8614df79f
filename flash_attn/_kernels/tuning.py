"""The tuning file: which kernels were quickest on the user's cards. docs/tuning.md gives its format."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from flash_attn._dispatch import library

FORMAT = "flash-attn tuning"
VERSION = 1
LONGEST = 1 << 29  # No sequence is longer.
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Choice:
    """Calls whose longest run of queries is from `shortest` to `longest` take this kernel, if it is of their bucket."""

    kernel: str
    causal: bool
    shortest: int = 0
    longest: int = LONGEST


@dataclass(frozen=True)
class Tuning:
    card: str
    choices: tuple[Choice, ...]


class UnreadableFile(Exception):
    pass


_active: tuple[Choice, ...] = ()


def path() -> Path | None:
    """None if FLASH_ATTN_TUNING_FILE is empty, which switches tuning off."""
    chosen = os.environ.get("FLASH_ATTN_TUNING_FILE")
    if chosen is not None:
        return Path(chosen) if chosen else None
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "flash-attn", "tuning.json")


def read(file: Path) -> dict[str, Tuning]:
    """By architecture; empty if there is no such file."""
    try:
        if not file.exists():
            return {}
        if not file.is_file() or file.stat().st_size > _LARGEST_FILE:
            raise UnreadableFile("it is not a tuning file")
        document = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableFile(f"it cannot be read: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UnreadableFile("it is not a tuning file")
    if document.get("version") != VERSION:
        raise UnreadableFile(f"it has version {document.get('version')!r}, and this release reads version {VERSION}")
    return {
        arch: Tuning(_field(entry, "card", str), tuple(map(_choice, _field(entry, "choices", list))))
        for arch, entry in _field(document, "architectures", dict).items()
    }


def write(file: Path, tunings: dict[str, Tuning]) -> None:
    """Replaces the file in one step, since other processes may be importing the package."""
    architectures = {arch: asdict(tuning) for arch, tuning in tunings.items()}
    document = {"format": FORMAT, "version": VERSION, "architectures": architectures}
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{file.name}.{os.getpid()}")
    draft.write_text(json.dumps(document, indent=1) + "\n")
    draft.replace(file)


def load() -> None:
    """Hands the file's choices to the planner."""
    _activate(())
    if (file := path()) is None:
        return
    try:
        _activate(_usable(read(file)))
    except UnreadableFile as error:
        message = f"flash_attn ignores {file}: {error}. `python -m flash_attn tune` tunes for this machine."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def active() -> tuple[Choice, ...]:
    return _active


@contextmanager
def choosing(*choices: Choice) -> Iterator[None]:
    """Inside, the planner has these choices and no others."""
    before = _active
    _activate(choices)
    try:
        yield
    finally:
        _activate(before)


def _usable(tunings: dict[str, Tuning]) -> list[Choice]:
    built = library.build_info().kernels
    archs = {kernel.partition("_")[0] for kernel in built}
    if tunings and archs.isdisjoint(tunings):
        raise UnreadableFile(f"it is for {', '.join(tunings)}, for which this build has no kernels")
    choices = [choice for arch, tuning in tunings.items() if arch in archs for choice in tuning.choices]
    if missing := [choice.kernel for choice in choices if choice.kernel not in built]:
        raise UnreadableFile(f"it names the kernel {missing[0]!r}, which this build lacks")
    return choices


def _activate(choices: Iterable[Choice]) -> None:
    global _active
    library.clear_preferences()
    _active = tuple(choice for choice in choices if library.add_preference(**asdict(choice)))


def _choice(entry: object) -> Choice:
    choice = Choice(*(_field(entry, field.name, field.type) for field in fields(Choice)))
    if not 0 <= choice.shortest <= choice.longest <= LONGEST:
        raise UnreadableFile(f"it is damaged: {choice.shortest} to {choice.longest} is no range of lengths")
    return choice


def _field(entry: object, name: str, kind: Any) -> Any:
    if not isinstance(entry, dict) or type(entry.get(name)) is not kind:
        raise UnreadableFile(f"it is damaged: {name!r} is missing, or is no {kind.__name__}")
    return entry[name]
