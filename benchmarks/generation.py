"""Whether the static steps of a decoder generate what the original does: generation.py FOLDER [NAME...] [--target T]

FOLDER has the models of generation_models.py. The original runs in onnxruntime alone, at its own sizes.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxlower
from onnxlower.backend import onnxruntime

TOKENS, ROOM, WINDOW_ROOM = 20, 32, 16
WORDS = "The Ġcapital Ġof Ġthe Ġlargest Ġcountry Ġin ĠEurope".split()
TRANSCRIBE = [50258, 50259, 50359, 50363]  # start, English, transcribe, no timestamps
NAMES = ("smollm2", "whisper", "gemma2", "lfm2", "lfm2_moe", "qwen3_5")


def runner(model):
    """The optimiser is off, since it would fuse a DequantizeLinear and its MatMul into a kernel of 8 bits."""
    options = onnxruntime().SessionOptions()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime().InferenceSession(model, options)
    names = [each.name for each in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def in_onnxruntime(path):
    """Without `accuracy_level`, at which its kernel would round the activations to 8 bits."""
    model = onnx.load(path)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return runner(model.SerializeToString())


class Compiler:
    def __init__(self, folder, arguments):
        self.folder, self.arguments, self.nodes, self.first = folder, arguments, [], {}

    def __call__(self, source, **options):
        """A function that runs the result. The steps of one model share their weights."""
        output = self.folder / f"step_{len(self.nodes)}.onnx"
        sharing = {"share_weights": self.first[source]} if source in self.first else {"external_data": True}
        self.first.setdefault(source, output)
        checks = {"validate": self.arguments.validate, "target": self.arguments.target}
        result = onnxlower.compile(source, output, assume="finite", **checks, **sharing, **options)
        self.nodes.append(sum(result.report.after.ops.values()))
        module = onnxlower.load(output)
        if options.get("bounds"):
            return lambda feed: onnxlower.execute_padded(module, feed)
        return in_onnxruntime(output)


def empty_states(path, sizes):
    inputs = (
        each for each in onnx.load(path, load_external_data=False).graph.input if each.name.startswith("past")
    )
    shapes = {
        each.name: [d.dim_value or sizes[d.dim_param] for d in each.type.tensor_type.shape.dim]
        for each in inputs
    }
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def generate(prefill, decode, prompt, states, rest):
    """`rest(count, new)` gives the other inputs, once there are `count` tokens of which some are new."""
    tokens, new, step = list(prompt), prompt, prefill
    for _ in range(TOKENS):
        results = step({"input_ids": np.array([new], prompt.dtype), **states, **rest(len(tokens), len(new))})
        states = {name: results[re.sub("^past(_key_values)?", "present", name)] for name in states}
        new, step = [int(results["logits"][0, -1].argmax())], decode
        tokens += new
    return tokens[len(prompt) :]


def prompt_for(folder, size):
    vocabulary = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    return np.array([vocabulary.get(word, number) % size for number, word in enumerate(WORDS)])


def language_model(folder, compiled):
    path, config = folder / "model.onnx", json.loads((folder / "genai_config.json").read_text())["model"]
    prompt, inputs = (
        prompt_for(folder, config["vocab_size"]),
        onnx.load(path, load_external_data=False).graph.input,
    )
    has_positions = any(each.name == "position_ids" for each in inputs)
    sizes = {
        "batch_size": 1,
        "kv_cache_dim": config["decoder"]["head_size"],
        "past_sliding_length": WINDOW_ROOM,
    }
    static = sizes | {"past_sequence_length": ROOM, "total_sequence_length": ROOM}
    named = {d.dim_param for each in inputs for d in each.type.tensor_type.shape.dim}
    ranges = {"attention_mask": (0, 1)} | ({"position_ids": (0, ROOM - 1)} if has_positions else {})

    def rest(count, new, room=None):
        positions = (
            {"position_ids": np.tile(np.arange(count - new, count), (3, 1, 1))} if has_positions else {}
        )
        return {"attention_mask": (np.arange(room or count) < count)[None].astype(np.int64), **positions}

    original = in_onnxruntime(path)
    want = generate(original, original, prompt, empty_states(path, sizes | {"past_sequence_length": 0}), rest)
    dims = {name: size for name, size in static.items() if name in named}
    steps = [
        compiled(path, dims=dims | {"sequence_length": length}, ranges=ranges) for length in (len(prompt), 1)
    ]
    return want, generate(
        *steps, prompt, empty_states(path, static), lambda count, new: rest(count, new, ROOM)
    )


def speech_model(folder, compiled):
    """It hears a seeded hum. The decoder concatenates its cache, so that gets a bound."""
    features = np.sin(np.arange(3000) / 40 + np.random.default_rng(0).normal(size=(1, 80, 1))).astype(
        np.float32
    )
    encoder, decoder, prompt = (
        folder / "encoder.onnx",
        folder / "decoder.onnx",
        np.array(TRANSCRIBE, np.int32),
    )
    states = empty_states(decoder, {"batch_size": 1, "past_sequence_length": 0})

    def transcribe(encode, prefill, decode):
        heard = encode({"audio_features": features})
        cross = {name: heard[name.replace("past", "present")] for name in states if "cross" in name}
        return generate(
            prefill, decode, prompt, {n: s for n, s in states.items() if n not in cross}, lambda *_: cross
        )

    original = in_onnxruntime(decoder)
    steps = [
        compiled(
            decoder, dims={"batch_size": 1, "sequence_length": length}, bounds={"past_sequence_length": ROOM}
        )
        for length in (len(prompt), 1)
    ]
    return transcribe(in_onnxruntime(encoder), original, original), transcribe(
        compiled(encoder, dims={"batch_size": 1}), *steps
    )


def row(folder, arguments):
    with tempfile.TemporaryDirectory() as output:
        compiled = Compiler(Path(output), arguments)
        try:
            want, got = (speech_model if (folder / "encoder.onnx").exists() else language_model)(
                folder, compiled
            )
        except onnxlower.CompileError as error:
            return False, f"{error}\n{error.result.report if error.result else ''}"
        size = sum(each.stat().st_size for each in Path(output).iterdir())
    same = next(
        (place for place, pair in enumerate(zip(want, got, strict=True)) if pair[0] != pair[1]), TOKENS
    )
    nodes = ", ".join(map(str, compiled.nodes))
    return (
        same == TOKENS,
        f"{same} of {TOKENS} tokens ({len(set(want))} distinct); {nodes} nodes; {size / 1e6:.1f} MB",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--target", default="qnn")
    parser.add_argument(
        "--validate", action="store_true", help="also validate each step, and ask an installed runtime"
    )
    arguments, right = parser.parse_args(), 0
    for name in arguments.names:
        holds, text = row(arguments.folder / name, arguments)
        right += holds
        print(f"{name:10} {text}", flush=True)
    print(
        f"{right} of {len(arguments.names)} are legal on {arguments.target}, and generate the original's first {TOKENS} tokens"
    )
    return int(right < len(arguments.names))


if __name__ == "__main__":
    sys.exit(main())
