"""Seeded damage to model files, and what goes wrong when they are read and lowered."""

import traceback
from pathlib import Path
from random import Random

import onnx

import onnxlower
from onnxlower.testing import generate
from onnxlower.testing.instances import Style, draw_case, drawable
from onnxlower.validation import checker_fault
from onnxlower.validation.checker import checker_message

ODD = (0, -1, 1, 2, 7, -9, 64, 1 << 31, -(1 << 63), (1 << 63) - 1)
EXAMPLES = Path(__file__).parents[2] / "examples"
TARGETS = ("dla", "qnn", EXAMPLES / "targets/primitives.toml")


def sample(rng):
    if rng.random() < 0.15:
        return onnxlower.to_proto(generate(rng.randrange(200)).module)
    return onnxlower.to_proto(draw_case(rng.choice(drawable()), rng, Style(constants=0.8)).module)


def messages(message):
    yield message
    for field, item in message.ListFields():
        if field.message_type:
            for each in [item] if hasattr(item, "ListFields") else item:
                yield from messages(each)


def change_a_field(model, rng):
    """The file still parses, so the damage gets as far as the rules."""
    parts = [each for each in messages(model) if each.ListFields()]
    message = rng.choices(
        parts, [6 if isinstance(each, onnx.AttributeProto | onnx.TensorProto) else 1 for each in parts]
    )[0]
    field, item = rng.choice(message.ListFields())
    if field.name == "raw_data" and len(item) >= 8:
        at = rng.randrange(len(item) // 8) * 8
        message.raw_data = item[:at] + rng.choice(ODD).to_bytes(8, "little", signed=True) + item[at + 8 :]
    elif isinstance(item, int | float | str | bytes) and rng.random() < 0.9:
        setattr(message, field.name, other(item, field, rng))
    elif hasattr(item, "pop") and rng.random() < 0.9:
        at, way = rng.randrange(len(item)), rng.randrange(4)
        if way == 0:
            del item[at]
        elif way == 1 or field.message_type:
            item.append(item[at])
        else:
            item[at] = other(item[at], field, rng)
    else:
        message.ClearField(field.name)


def other(item, field, rng):
    if isinstance(item, str | bytes):
        return rng.choice([item[:0], item[1:], item + item, item[::-1]])
    if isinstance(item, float):
        return rng.choice([0.0, -1.0, float("nan"), float("inf"), 1e30])
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    return rng.choice(ODD if field.type == field.TYPE_INT64 else range(30))


def damaged(seed):
    rng = Random(seed)
    model = sample(rng)
    if rng.random() < 0.6:
        for _ in range(rng.choice([1, 1, 2])):
            change_a_field(model, rng)
        return model.SerializeToString()
    data = bytearray(model.SerializeToString())
    for _ in range(rng.choice([1, 1, 3])):
        data[rng.randrange(len(data))] = rng.choice([rng.randrange(16), rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def fault(seed, folder):
    """Nothing, if the file is refused with a cause, or its result is right."""
    (path := Path(folder, "damaged.onnx")).write_bytes(damaged(seed))
    try:
        module = onnxlower.load(path)
        result = onnxlower.lower(module, Random(seed).choice(TARGETS))
        assert str(result.report) and result.report.to_json() and result.report.to_html() and str(module)
        onnxlower.save(result.module, Path(folder, "result.onnx"))
        if checker_fault(path, result.module) or checker_message(path):
            return ""  # the command line writes no such result; and an invalid file has no right one
        found = onnxlower.validate(module, result.module, styles=["plain"], original_file=path, timeout=3)
    except onnxlower.InputError:
        return ""
    except Exception as error:
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if "site-packages" not in each.filename
        ]
        return f"{type(error).__name__} in {Path(frames[-1].filename).name}:{frames[-1].name}: {error}"
    return f"misread: {found.cause}" if found.outcome is onnxlower.Outcome.MISMATCH else ""
