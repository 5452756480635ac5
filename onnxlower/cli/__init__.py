"""The command line. Exit status 0 is success, 1 a negative verdict, 2 bad input or usage."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from .arguments import parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    from ..ir import InputError, printable

    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a name that the console cannot show is no reason to fail
            stream.reconfigure(errors="backslashreplace")
    if argv is None:  # so that partial files are removed, as on Ctrl-C
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    module, function = arguments.command.split(":")
    try:
        status: int = getattr(import_module(f".{module}", __name__), function)(arguments)
        sys.stdout.flush()
    except InputError as error:
        print(f"onnxlower: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("onnxlower: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
