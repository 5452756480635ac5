"""The commands and their flags. This imports nothing heavy, so that --help is instant."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._version import __version__


def _named(text: str, form: str) -> tuple[str, str]:
    name, equals, item = text.rpartition("=")  # a name may have `=` in it; a value never does
    if not equals or not name:
        raise ArgumentTypeError(f"{text!r} is not {form}")
    return name, item.strip()


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    """As in x=1,3,8,8, x:1x3x8x8, x:[1,3,8,8] and x[1,3,8,8]. The name may have any of these signs in it."""
    found = re.fullmatch(r"(.+)=([^=:[]*)|(.+?)[=:]?(\[[^[]*\])\s*|(.+):([^:]*)", text, re.DOTALL)
    if not found:
        raise ArgumentTypeError(f"{text!r} is not NAME=1,3,224,224")
    name, item = (each for each in found.groups() if each is not None)
    if re.fullmatch("'.+'", name):  # trtexec quotes a name with a colon
        name = name[1:-1]
    item = item.strip()
    sizes = [
        each
        for each in re.split(r"\s*[,xX\N{MULTIPLICATION SIGN}]\s*|\s+", item.strip("[]() ,"))
        if item.strip("[]() ")
    ]
    if not all(each.isdecimal() for each in sizes):
        raise ArgumentTypeError(f"{item!r} is not a list of sizes, such as 1,3,224,224 or 1x3x224x224")
    return name, tuple(map(int, sizes))


def _shapes(text: str) -> list[tuple[str, tuple[int, ...]]]:
    """Other tools list several in one word, as in x:1x3,y:1x4 and x[1,3],y[1,4]."""
    parts = re.split(r"(?<=[\d\]])[, ] *(?=[^\d\s,xX\])][^,]*[=:[]|[xX][^,]*[=:[])", text)
    with suppress(ArgumentTypeError):
        return [_shape(each) for each in parts]
    return [_shape(text)]


def _dim(text: str) -> tuple[str, int]:
    name, item = _named(text, "NAME=SIZE")
    if not item.isdecimal():
        raise ArgumentTypeError(f"{item!r} is not a size")
    return name, int(item)


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, item = _named(text, "NAME=LO:HI")
    try:
        low, high = (
            int(end) if re.fullmatch(r"\s*[-+]?\d+\s*", end) else float(end) for end in item.split(":")
        )
    except ValueError:
        raise ArgumentTypeError(f"{item!r} is not LO:HI, such as 0:30521 or -1.5:1.5") from None
    return name, (low, high)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0")
    return int(text)


def _positive(text: str) -> int:
    if _count(text) < 1:
        raise ArgumentTypeError("has to be at least 1")
    return int(text)


def _model_flags(command: ArgumentParser, *models: str) -> None:
    for name in models:
        command.add_argument(name, type=Path, metavar=name.upper(), help="a .onnx or .onnxtxt file")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    command.add_argument(
        "--shape",
        type=_shapes,
        action="extend",
        default=[],
        metavar="NAME=1,3,224,224",
        help="pin or change an input's shape",
    )
    command.add_argument("--dim", type=_dim, metavar="NAME=SIZE", help="pin a named dimension", **repeated)
    command.add_argument(
        "--fix",
        type=lambda text: _named(text, "NAME=VALUE"),
        metavar="NAME=VALUE",
        help="make an input a constant: JSON, or FILE.npy",
        **repeated,
    )
    command.add_argument(
        "--freeze-weights", action="store_true", help="make each input with a default a constant"
    )
    command.add_argument(
        "--layout",
        type=lambda text: _named(text, "NAME=NHWC"),
        metavar="NAME=NHWC",
        help="make an input or output channels-last",
        **repeated,
    )
    command.add_argument(
        "--range", type=_range, metavar="NAME=LO:HI", help="bounds of an input's values", **repeated
    )
    command.add_argument(
        "--assume", metavar="FACT", help="grant `finite`, `no-signed-zeros` or `nonempty`", **repeated
    )


def _target_flag(command: ArgumentParser, required: bool) -> None:
    command.add_argument(
        "--target", required=required, metavar="NAME|FILE.toml", help="see `onnxlower targets`"
    )


def _inputs_flag(command: ArgumentParser, role: str) -> None:
    forms = "FEED.npz, NAME=FILE.npy, or a folder of samples or of input_N.pb; may be repeated"
    command.add_argument("--inputs", action="append", default=[], metavar="FEED", help=f"{role}: {forms}")


def _run_flags(command: ArgumentParser) -> None:
    _inputs_flag(command, "run on these inputs, not on drawn ones")
    command.add_argument("--seed", type=_count, default=0, help="for the drawn inputs")
    _executor_flag(command, "what runs the second model")
    command.add_argument(
        "--timeout",
        type=_positive,
        metavar="SECONDS",
        help="for validation; by default 20, and more for a larger file",
    )


def _executor_flag(command: ArgumentParser, role: str, required: bool = False) -> None:
    forms = "a built-in name, FILE.py:FUNCTION or module:function; add @PYTHON for another environment"
    command.add_argument("--executor", required=required, metavar="EXECUTOR", help=f"{role}: {forms}")


def _output_flags(command: ArgumentParser, name: str) -> None:
    command.add_argument(
        "-o", "--output", type=Path, required=True, metavar=name, help="written only on success"
    )
    command.add_argument("--external-data", action="store_true", help="write the weights to OUT.data")


def _report_flags(command: ArgumentParser) -> None:
    command.add_argument("--report", type=Path, metavar="FILE", help="write FILE.json or FILE.html")
    command.add_argument(
        "-v", "--verbose", action="store_true", help="print every cause, and every rule that declined"
    )


def _rewrite_flags(command: ArgumentParser, output: str = "OUT") -> None:
    _model_flags(command, "model")
    _output_flags(command, output)
    command.add_argument("--exact", action="store_true", help="refuse rewrites that may change rounding")
    command.add_argument("--opset", type=_positive, metavar="N", help="give the result exactly this opset")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    command.add_argument("--pad", action="store_true", help="make every shape static, up to its bound")
    command.add_argument(
        "--bound",
        type=_dim,
        metavar="DIM=N",
        help="the most that a size can be, also as TENSOR:AXIS=N or TENSOR:trips=N; implies --pad",
        **repeated,
    )
    command.add_argument("--rules", metavar="FILE.py", help="rules and operators of your own", **repeated)
    command.add_argument(
        "--disable", metavar="RULE", help="turn a rule off; see `onnxlower passes --rules`", **repeated
    )
    _run_flags(command)
    command.add_argument(
        "--no-validate", action="store_true", help="do not run the result against the original"
    )
    _report_flags(command)


def _watching_flags(command: ArgumentParser) -> None:
    command.add_argument(
        "--timings", action="store_true", help="print time, op counts and rules for each pass"
    )
    command.add_argument(
        "--print-after", choices=["ir", "diff"], help="print the IR, or its change, after each pass"
    )
    command.add_argument(
        "--check-each", choices=["verify", "validate"], help="check the module after each pass"
    )


def _subject_flags(command: ArgumentParser) -> None:
    subject = command.add_mutually_exclusive_group()
    subject.add_argument("--passes", metavar="PIPELINE", help="test these passes")
    _target_flag(command, required=False)
    subject.add_argument(
        "--command", dest="tool", metavar="'TOOL {input} {output}'", help="test a program; no shell is used"
    )
    command.add_argument("--fp16", action="store_true", help="narrow to float16 as well")
    _executor_flag(command, "test this runtime, alone or on what the passes make")
    command.add_argument("--timeout", type=_positive, default=60, metavar="SECONDS", help="for each case")


def parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="onnxlower", description="Lowers ONNX models until a restricted backend accepts them."
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: str, summary: str) -> ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=function)
        return command

    command = add("compile", "rewriting:compile_model", "lower a model for a target, and validate the result")
    _target_flag(command, required=True)
    _rewrite_flags(command)
    _watching_flags(command)
    command.add_argument("--fp16", action="store_true", help="compute in float16")
    command.add_argument(
        "--quantize", choices=["int8", "int16"], help="write a QDQ model, calibrated on --inputs"
    )
    command.add_argument(
        "--keep-float", action="append", default=[], metavar="OP_OR_NODE", help="do not quantize these nodes"
    )
    command.add_argument(
        "--share-weights",
        type=Path,
        metavar="OTHER.onnx",
        help="use the data file of this model for the weights that it has too",
    )
    command.add_argument(
        "--repair", action="store_true", help="avoid each form that the executor refuses or gets wrong"
    )
    command.add_argument(
        "--keep-converted",
        type=Path,
        metavar="DIR",
        help="keep the files that the executor's converter writes",
    )
    command.add_argument(
        "--adapt-io", action="store_true", help="leave the edge Casts and Reshapes to the caller"
    )
    command.add_argument(
        "--allow-illegal", action="store_true", help="write the result even if nodes are left"
    )

    command = add("opt", "rewriting:optimise", "run passes on a model, and validate the result")
    command.add_argument(
        "--passes", required=True, metavar="PIPELINE", help='see `onnxlower passes`; "" only converts'
    )
    _target_flag(command, required=False)
    _rewrite_flags(command)
    _watching_flags(command)

    command = add(
        "split", "splitting:split", "write the legal and the host parts of a model, and validate the chain"
    )
    _target_flag(command, required=True)
    _rewrite_flags(command, "DIR")
    command.add_argument(
        "--host", action="append", default=[], metavar="OP_OR_NODE", help="keep these nodes on the host"
    )
    command.add_argument("--fp16", action="store_true", help="compute in float16")

    command = add("extract", "splitting:extract", "cut out the part between named tensors")
    _model_flags(command, "model")
    _output_flags(command, "OUT")
    tensors: dict[str, Any] = {"action": "append", "default": [], "metavar": "T1,T2"}
    command.add_argument("--from", dest="sources", help="its inputs; by default the model's", **tensors)
    command.add_argument("--to", help="its outputs; by default the model's", **tensors)

    for name, summary in (
        ("check", "list the nodes that a target refuses"),
        ("plan", "print the execution plan"),
    ):
        command = add(name, f"inspecting:{name}", summary)
        _target_flag(command, required=True)
        _model_flags(command, "model")
        command.add_argument("--json", action="store_true", help="print JSON")
        if name == "check":
            _report_flags(command)
            command.add_argument(
                "--ask-backend", action="store_true", help="also ask the target's real compiler"
            )
        else:
            command.add_argument(
                "-o",
                "--output",
                type=Path,
                metavar="PLAN.json",
                help="write it, with its constants in PLAN.bin",
            )

    command = add("show", "inspecting:show", "print a model as typed IR")
    _model_flags(command, "model")
    command.add_argument("--ranges", action="store_true", help="print what is proved of each value")

    command = add("diff", "fuzzing:diff", "compare two models, and find the first value that differs")
    _model_flags(command, "a", "b")
    _run_flags(command)
    command.add_argument("--baseline", metavar="NAME", help="what runs the first model")
    command.add_argument(
        "--tolerance", type=float, metavar="T", help="a fixed relative bound; 0 also tells -0.0 from 0.0"
    )
    command.add_argument("--fp16", action="store_true", help="allow for the second computing in float16")

    command = add("fuzz", "fuzzing:fuzz", "look for faults with generated models")
    _subject_flags(command)
    command.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="where findings are saved"
    )
    command.add_argument("--count", type=_positive, default=200, help="cases to run")
    command.add_argument("--seed", type=_count, default=0, help="the same seed gives the same cases")
    command.add_argument(
        "--jobs",
        type=_positive,
        default=min(os.cpu_count() or 1, 8),
        help="cases at a time; by default one for each core, up to 8",
    )
    command.add_argument("--scheduler", metavar="ADDRESS", help="run on a dask cluster")

    command = add("reduce", "fuzzing:reduce", "shrink a model on which passes or a program fail")
    _subject_flags(command)
    _model_flags(command, "model")
    command.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="its inputs go beside it"
    )
    _inputs_flag(command, "the inputs on which it fails")

    command = add("replay", "fuzzing:replay", "run a saved finding again")
    command.add_argument("finding", type=Path, metavar="DIR", help="a folder that fuzz saved")
    _subject_flags(command)

    command = add("learn", "learning:learn", "write a target file by running a backend")
    _executor_flag(command, "the backend", required=True)
    command.add_argument(
        "-o", "--output", type=Path, required=True, metavar="TARGET.toml", help="the target file"
    )
    command.add_argument("--model", type=Path, metavar="MODEL", help="probe only what this model can need")
    _model_flags(command)
    command.add_argument("--jobs", type=_positive, default=1, help="probes at a time")
    command.add_argument("--timeout", type=_positive, default=30, metavar="SECONDS", help="for each probe")
    command.add_argument(
        "--journal", type=Path, metavar="FILE", help="keep the verdicts here, to use them again"
    )

    command = add("targets", "inspecting:targets", "list the targets, or print one's table")
    command.add_argument("name", nargs="?", metavar="NAME|FILE.toml")
    command = add("passes", "inspecting:passes", "list the passes")
    command.add_argument("--rules", action="store_true", help="list the rules instead")
    return root
