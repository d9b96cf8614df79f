"""A ninja graph whose commands take their words unchanged, whatever characters those hold."""

import io
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from .common import BuildError, write_if_changed

Words = Iterable[str | Path]


class NinjaGraph:
    def __init__(self, **variables: Words) -> None:
        try:
            from ninja.ninja_syntax import Writer
        except ImportError:
            raise BuildError("the ninja package was not found; run `pip install ninja`") from None
        self._text = io.StringIO()
        self._writer = Writer(self._text, width=sys.maxsize)  # type: ignore[arg-type]  # Its stub is wrong.
        self._writer.variable("dollar", "$$")
        for name, words in variables.items():
            self._writer.variable(name, _quoted(words))

    def rule(self, name: str, command: str, description: str, follows_headers: bool = False) -> None:
        """A command that follows headers lists them in `$out.d`."""
        depfile, deps = ("$out.d", "gcc") if follows_headers else (None, None)
        self._writer.rule(name, command, description, depfile, deps=deps)

    def build(self, rule: str, output: str | Path, inputs: Words, **variables: Words) -> None:
        # The writer escapes a path's spaces and colons, but leaves a dollar to mean a variable.
        paths = [str(path).replace("$", "${dollar}") for path in (output, *inputs)]
        self._writer.build(
            paths[:1], rule, paths[1:], variables={key: _quoted(each) for key, each in variables.items()}
        )

    def run(self, folder: Path, *arguments: str | Path, stdout: int | None = None) -> bool:
        """Whether ninja succeeded. The caller has locked the folder."""
        write_if_changed(folder / "build.ninja", self._text.getvalue())
        ninja = shutil.which("ninja", path=Path(sys.executable).parent) or "ninja"
        return subprocess.run([ninja, *arguments], cwd=folder, stdout=stdout).returncode == 0


def _quoted(words: Words) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")
