from typing import NamedTuple

import pytest

from nonlin.cli import main


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_command(capsys):
    """Run `nonlin` in this process. An uncaught exception, which a user would see as a traceback, fails the test."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run
