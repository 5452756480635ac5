"""Exports the zoo, with seeded random weights: build.py DIR [NAME...]

It needs torch, torchvision, timm, transformers and onnxscript. Every third model goes to DIR/unseen, from which no probe
is made, and the others to DIR/seen.
"""

import os
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import torch
from architectures import ARCHITECTURES
from idioms import IDIOMS, idiom
from onnxruntime.quantization import QuantType, quantize_static

# Whether through torch.export, and the opset. Their number is no multiple of 3, so the unseen third gets each.
EXPORTERS = [(False, 17), (True, 18), (False, 13), (False, 20), (True, 23), (False, 14), (True, 21)]
# What onnxruntime's quantizer makes of others: the source, the activations' type, and whether weights go by channel.
QUANTIZED = {
    "keras_cnn_qdq": ("keras_cnn", QuantType.QUInt8, False),
    "shufflenet_qdq": ("shufflenet", QuantType.QInt8, True),
    "mobilenet_v2_qdq": ("mobilenet_v2", QuantType.QUInt8, True),
    "resnet18_qdq": ("resnet18", QuantType.QUInt8, True),
}


def settled(module, feed):
    """With the statistics that its batch norms would have, and no weight left at 0 or 1, which exporters fold."""
    with torch.no_grad():
        for each in module.parameters():
            each += 0.1 * torch.randn_like(each) * (each.ndim == 1 or each.std() < 1e-4)
        norms = [
            each
            for each in module.modules()
            if hasattr(each, "running_mean") and each.running_mean is not None
        ]
        for each in norms:
            each.momentum = None
        if norms:
            module.train()(*(torch.randn(8, *each.shape[1:]) for each in feed.values()))
    return module.eval()


def export(name, number, path):
    torch.manual_seed(0)
    module, feed = ARCHITECTURES[name]()
    dynamo, opset = EXPORTERS[number % len(EXPORTERS)]
    options = {
        "input_names": list(feed),
        "output_names": ["output"],
        "external_data": False,
        "verbose": False,
    }
    torch.onnx.export(
        settled(module, feed), tuple(feed.values()), path, dynamo=dynamo, opset_version=opset, **options
    )
    return {key: each.numpy() for key, each in feed.items()}


def quantize(name, path):
    origin, activations, per_channel = QUANTIZED[name]
    source = next(path.parent.parent.glob(f"*/{origin}.onnx"))
    feeds = iter([feed := dict(np.load(source.with_suffix(".npz")))])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(source, path, reader, per_channel=per_channel, activation_type=activations)
    return feed


def main(folder, *names):
    warnings.simplefilter("ignore")
    for number, name in enumerate([*ARCHITECTURES, *IDIOMS, *QUANTIZED]):
        if names and name not in names:
            continue
        path = Path(folder, "unseen" if number % 3 == 2 else "seen", f"{name}.onnx")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in IDIOMS:
            model, feed = idiom(name)
            onnx.save(model, path)
        else:
            feed = quantize(name, path) if name in QUANTIZED else export(name, number, path)
        np.savez(path.with_suffix(".npz"), **feed)
        print(path, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
