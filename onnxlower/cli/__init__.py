"""The command line. Exit status 0 is success, 1 a negative verdict, 2 bad input or usage."""

from __future__ import annotations

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import TextIO

from .arguments import parser
from .signals import end_on_signals


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _prepare_streams()
        try:
            return _run(argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return _failed("interrupted", 130)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        _silence(sys.stdout)
        return 141
    except MemoryError:
        return _failed("there is not enough memory for this model")
    except OSError as error:
        if error.filename is None:
            _silence(sys.stdout)
        return _failed(f"{error.filename or 'cannot write the output'}: {error.strerror or error}")


def _run(argv: Sequence[str] | None) -> int:
    arguments = parser().parse_args(argv)
    with end_on_signals(_output_folders(arguments)) if argv is None else nullcontext():  # the process is ours
        return _command(arguments, sys.argv[1:] if argv is None else argv)


def _output_folders(arguments: Namespace) -> list[Path]:
    outputs = filter(None, (getattr(arguments, name, None) for name in ("output", "report")))
    return [folder for each in outputs for folder in (each, each.parent)]


def _command(arguments: Namespace, words: Sequence[str]) -> int:
    from ..ir import InputError, Notice, collector_paused, command_line, one_command, printable

    arguments.line = command_line(["onnxlower", *words])
    module, function = arguments.command.split(":")
    with collector_paused():  # imports make many objects, and no garbage
        command = getattr(import_module(f".{module}", __name__), function)
    try:
        with one_command(), warnings.catch_warnings():
            warnings.simplefilter("always", Notice)
            warnings.showwarning = lambda message, *_: print(
                printable(f"onnxlower: {message}"), file=sys.stderr
            )
            return int(command(arguments))
    except InputError as error:
        return _failed(printable(str(error)))


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            # it was closed, and its number must not go to a file that is written later
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if hasattr(stream := getattr(sys, name), "reconfigure"):
            # a name that the console cannot show is no failure
            stream.reconfigure(errors="backslashreplace")


def _silence(stream: TextIO) -> None:
    """Or Python would try again at its exit, and complain."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _failed(message: str, status: int = 2) -> int:
    try:
        print(f"onnxlower: {message}", file=sys.stderr, flush=True)
    except OSError:
        _silence(sys.stderr)
    return status
