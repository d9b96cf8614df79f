"""The pytest plugin behind --run-every-kernel: the session fails if a kernel of this build was never launched.

The emulators append each launch to one file, so it covers xdist's workers and the tests' own subprocesses alike.
"""

import os
import tempfile

import pytest


def never_launched(built, log):
    """A kernel's mangled name contains its instance's, after the length."""
    launched = "".join(set(log))
    return [name for name in built if f"{len(name)}{name}" not in launched]


class LaunchLog:
    def __init__(self, built):
        self._built = built
        self._file = tempfile.NamedTemporaryFile("r")  # noqa: SIM115  (it lasts as long as the session)
        self._idle = []
        os.environ["FLASH_ATTN_EMULATOR_LOG"] = self._file.name

    def pytest_sessionfinish(self, session):
        with self._file as log:
            # After a failure, the kernels of the tests that were cut short would only add noise.
            if session.exitstatus == pytest.ExitCode.OK:
                self._idle = never_launched(self._built, log)
        if self._idle:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for name in self._idle:
            terminalreporter.line(f"FAILED: {name} is built, but ran in no test", red=True)
