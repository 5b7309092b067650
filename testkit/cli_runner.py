"""Run the `flawd` command, in the calling process or in a child process."""

import logging
import os
import subprocess
import sys
import warnings
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from unittest.mock import patch

from edge.commands.cli import LOG_FORMAT, run_command

# The categories that an interpreter without -W options does not print.
IGNORED_WARNINGS = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def run_cli_process(*arguments, check=True, **options):
    """Run `flawd` in a child process, for tests of timing, signals, forks, start-up and imports.

    `options` are passed to subprocess.run.
    """
    command = [sys.executable, "-m", "edge", *map(str, arguments)]
    return _check_result(subprocess.run(command, capture_output=True, text=True, **options), check)


def run_cli(*arguments, check=True, cwd=None, env=None, input=""):
    """Run `flawd` in this process, which avoids the import time. Uncaught exceptions propagate."""
    arguments, returncode = list(map(str, arguments)), None
    with ExitStack() as files:
        stdin, stdout, stderr = (files.enter_context(TemporaryFile("w+")) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        with (
            patch.dict(os.environ, dict(os.environ if env is None else env), clear=True),
            _change_directory(cwd or os.curdir),
            patch.object(sys, "stdin", stdin),
            _redirect_stream("stdout", 1, stdout),
            _redirect_stream("stderr", 2, stderr),
            _print_diagnostics(),
        ):
            try:
                run_command(arguments)
            except SystemExit as error:
                returncode = int(error.code or 0)
        stdout.seek(0)
        stderr.seek(0)
        result = subprocess.CompletedProcess(arguments, returncode, stdout.read(), stderr.read())
    return _check_result(result, check)


def _check_result(result, check):
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@contextmanager
def _change_directory(directory):
    previous_directory = os.getcwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(previous_directory)


@contextmanager
def _redirect_stream(name, descriptor, file):
    """Redirect the descriptor too, so that the output of C libraries and children is captured."""
    getattr(sys, name).flush()
    saved_descriptor = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        with (
            open(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False) as stream,
            patch.object(sys, name, stream),
        ):
            yield
    finally:
        os.dup2(saved_descriptor, descriptor)
        os.close(saved_descriptor)


@contextmanager
def _print_diagnostics():
    """Send log records and warnings to stderr, where pytest would otherwise intercept them."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    with patch.object(logging.root, "handlers", [handler]), warnings.catch_warnings():
        for category in IGNORED_WARNINGS:
            warnings.simplefilter("ignore", category)
        warnings.showwarning = lambda *details: sys.stderr.write(
            warnings.formatwarning(*details[:4])
        )
        yield
