"""How each vendor's runtime is asked. It runs in the worker, so it imports nothing of this package.

A function gets a model's path, its inputs in order, the names of its outputs, and a device. It loads the model, and
returns a function that runs it. Either raises unless the whole model runs on the backend. It may write to the current
folder. Without inputs it only converts the model, and leaves the converter's files there, named `net.*`.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Feed = dict[str, Any]

# The Snapdragon X Elite. Without a model the compiler refuses some graphs, and gets others wrong.
QNN_SETTINGS = {"soc_model": "60", "offload_graph_io_quantization": "0"}


class Vendor(NamedTuple):
    package: str
    module: str  # the slow import, which is done once
    half_precision: bool = False
    simulated: bool = False  # so a run of a real model takes minutes
    device: str = ""  # the usual one, if another can be named
    files: tuple[str, ...] = ()  # the suffixes of what its converter writes
    timed: bool = True  # its times here say something of its users' machines


VENDORS = {
    "mnn": Vendor("MNN", "MNN", files=(".mnn", ".mnn.weight")),
    "ncnn": Vendor("ncnn", "ncnn", files=(".ncnn.param", ".ncnn.bin")),
    "opencv": Vendor("opencv-python-headless", "cv2"),
    "openvino": Vendor("openvino", "openvino", device="CPU", files=(".xml", ".bin")),
    "qnn": Vendor(
        "onnxruntime-qnn",
        "onnxruntime",
        True,
        True,
        QNN_SETTINGS["soc_model"],
        (".context.onnx",),
        timed=False,
    ),
    "rknn": Vendor("rknn-toolkit2", "rknn.api", True, True, "rk3588", (".rknn",), timed=False),
    "tract": Vendor("tract", "tract", files=(".nnef.tar",)),
    "webgpu": Vendor("onnxruntime-ep-webgpu", "onnxruntime", timed=False),
}


def prepare(name: str) -> str:
    """Import a runtime, and say which release it is."""
    vendor = VENDORS[name]
    try:
        version = metadata.version(vendor.package)
    except metadata.PackageNotFoundError:
        raise ImportError(f'{vendor.package} is not installed: pip install ".[{name}]"') from None
    import_module(vendor.module)
    return f"{vendor.package} {version}"


def _printed() -> str:
    """What has gone to the standard streams during this request."""
    sys.stdout.flush()
    return re.sub(r"\x1b\[[\d;]*m", "", Path(os.environ["ONNXLOWER_LOG"]).read_text(errors="replace"))


def _require(condition: object, what: str) -> None:
    if not condition:
        complaint = re.search(
            r"^.*(^E |error|fail|not support|unsupported|not exist).*$", _printed(), re.I | re.M
        )
        raise RuntimeError(f"{what}: {complaint[0]}" if complaint else what)


def _require_none_on_the_cpu(kinds: set[str]) -> None:
    if kinds:
        raise RuntimeError(f"it leaves {', '.join(sorted(kinds))} to the CPU")


def rknn(model: str, feed: Feed | None, outputs: list[str], device: str) -> Any:
    """Built in float16, and simulated. Only the verbose log says where a layer runs."""
    toolkit = import_module("rknn.api").RKNN(verbose=True)
    # Without `remove_reshape`, an edge of another rank than 4 costs a CPU layer.
    toolkit.config(target_platform=device, remove_reshape=True)
    _require(toolkit.load_onnx(model) == 0, "it does not load")
    _require(toolkit.build(do_quantization=False) == 0, "it does not build")
    table = [
        row.groupdict() for row in re.finditer(r"\] \d+ +(?P<kind>\S+) +\S+ +(?P<unit>[CGN]PU) ", _printed())
    ]
    _require(table, "its log lists no layers")
    edges = ("InputOperator", "OutputOperator")
    _require_none_on_the_cpu(
        {row["kind"] for row in table if row["unit"] != "NPU" and row["kind"] not in edges}
    )
    if feed is None:
        return _require(toolkit.export_rknn("net.rknn") == 0, "it is not exported")
    _require(toolkit.init_runtime() == 0, "its simulator does not start")
    arrays = [each.astype(np.float32) if each.dtype == np.float64 else each for each in feed.values()]
    return lambda: toolkit.inference(arrays, data_format=["nchw" for _ in arrays])


def ncnn(model: str, feed: Feed | None, outputs: list[str], device: str) -> Any:
    """Converted by pnnx, and run in float32. pnnx leaves what it cannot convert as layers that ncnn lacks."""
    runtime, converter = import_module("ncnn"), util.find_spec("pnnx")
    assert converter and converter.origin, "pnnx is not installed"
    shutil.copyfile(model, "net.onnx")  # pnnx writes beside its input
    status = subprocess.call([Path(converter.origin).parent / "pnnx", "net.onnx", "fp16=0"])
    _require(status == 0 and Path("net_ncnn.py").is_file(), "pnnx does not convert it")
    net, layers = runtime.Net(), Path("net.ncnn.param").read_text().splitlines()
    net.opt.num_threads = 1
    for option in dir(net.opt):
        if option.startswith(("use_fp16", "use_bf16")):
            setattr(net.opt, option, False)
    _require(
        net.load_param("net.ncnn.param") == 0 and net.load_model("net.ncnn.bin") == 0, "it does not load"
    )
    if feed is None:
        return None
    sample = Path("net_ncnn.py").read_text()

    def batch_axis(blob: str) -> int:
        """pnnx picks it, and tells only in the script that it writes."""
        found = re.search(rf"\b{blob}\.numpy\(.{{0,3}}batch_index=(\d+)", sample)
        assert found, f"pnnx names no batch axis for {blob}"
        return int(found[1])

    ids = {word for line in layers if line.startswith("Embed ") for word in line.split()}
    # An input with several readers goes through a Split first.
    ids |= {
        line.split()[4]
        for line in layers
        if line.startswith("Split ") and not ids.isdisjoint(line.split()[5:])
    }
    blobs = {f"in{slot}": each for slot, each in enumerate(feed.values()) if f"in{slot}" in net.input_names()}
    dense = {
        blob: np.ascontiguousarray(each, np.int32 if blob in ids else np.float32)
        for blob, each in blobs.items()
    }
    made = [f"out{slot}" for slot in range(len(outputs))]
    axes = {blob: batch_axis(blob) for blob in (*dense, *made)}

    def run() -> list[Any]:
        extractor, results = net.create_extractor(), []
        for blob, array in dense.items():
            extractor.input(blob, runtime.Mat(array, batch_index=axes[blob]).clone())
        for blob in made:
            failed, matrix = extractor.extract(blob)
            _require(not failed and not matrix.empty(), f"it does not compute {blob}")
            results.append(np.array(matrix.numpy(batch_index=axes[blob])))
        return results

    return run


def mnn(model: str, feed: Feed | None, outputs: list[str], device: str) -> Any:
    """Through the converter's library: its command installs a package and reports each use."""
    runtime = import_module("MNN")
    import_module("_tools").mnnconvert(
        ["mnnconvert", "-f", "ONNX", "--modelFile", model, "--MNNModel", "net.mnn"]
    )
    _require(Path("net.mnn").is_file(), "it does not convert")
    if feed is None:
        return None
    expr, variables = runtime.expr, runtime.expr.load_as_dict("net.mnn")
    dtypes = {expr.float: "float32", expr.int: "int32", expr.int8: "int8", expr.uint8: "uint8"}
    fed = {
        name: expr.const(
            array.astype(dtypes[variables[name].dtype]), list(array.shape), expr.NCHW, variables[name].dtype
        )
        for name, array in feed.items()
        if name in variables
    }
    net = runtime.nn.load_module_from_file("net.mnn", list(fed), outputs)

    def as_array(value: Any) -> Any:
        planar = expr.convert(value, expr.NCHW) if value.data_format == expr.NC4HW4 else value
        return np.reshape(np.array(planar.read()) if planar.size else [], planar.shape)

    return lambda: [as_array(each) for each in net.forward(list(fed.values()))]


def opencv(model: str, feed: Feed | None, outputs: list[str], device: str) -> Any:
    """OpenCV's own engine, not the onnxruntime that it can hand a model to."""
    cv2 = import_module("cv2")
    net = cv2.dnn.readNetFromONNX(model, cv2.dnn.ENGINE_OPENCV)
    _require(not net.empty(), "it does not load")
    if feed is None:
        return None
    cv2.setNumThreads(1)

    def run() -> Any:
        for name, array in feed.items():
            net.setInput(cv2.Mat(array, wrap_channels=False), name)  # or three axes would be read as an image
        return net.forward(outputs)

    return run


def tract(model: str, feed: Feed | None, outputs: list[str], device: str) -> Any:
    runtime = import_module("tract")
    typed = runtime.onnx().load(model).into_model()
    if feed is None:
        return runtime.nnef().write_model_to_tar(typed, "net.nnef.tar")
    arrays = [feed[typed.input_name(slot)] for slot in range(typed.input_count())]

    def as_array(value: Any) -> Any:
        try:
            return value.to_numpy()
        except runtime.TractError:  # it holds what comes from a shape as symbols
            return value.convert_to(runtime.DatumType.I64).to_numpy()

    runnable = typed.into_runnable()
    return lambda: [as_array(each) for each in runnable.run(arrays)]


def openvino(model: str, feed: Feed | None, outputs: list[str], device: str) -> Any:
    """On the CPU it is held to float32."""
    runtime = import_module("openvino")
    core = runtime.Core()
    on_the_cpu = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    net = core.compile_model(model, device, on_the_cpu if device == "CPU" else {})
    if feed is None:
        return runtime.save_model(core.read_model(model), "net.xml", compress_to_fp16=False)
    by_name = [next((feed[name] for name in port.names if name in feed), None) for port in net.inputs]
    renamed = any(each is None for each in by_name)  # as an input is that goes straight to an output
    return lambda: net(list(feed.values()) if renamed else by_name).to_tuple()


def plugin_session(
    plugin: Any, settings: dict[str, str], model: str | bytes, context: str = ""
) -> tuple[Any, list[str]]:
    """A session on a provider that is a plugin, and the ops that it leaves to the CPU. It saves a compiled `context`."""
    runtime, provider = import_module("onnxruntime"), plugin.get_ep_name()
    if all(each.ep_name != provider for each in runtime.get_ep_devices()):
        runtime.register_execution_provider_library(provider, plugin.get_library_path())
    devices = [each for each in runtime.get_ep_devices() if each.ep_name == provider]
    if not devices:
        raise RuntimeError(f"{provider} finds no device")
    options = runtime.SessionOptions()
    options.add_provider_for_devices(devices[:1], settings)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if context:
        for key, item in (("enable", "1"), ("embed_mode", "1"), ("file_path", context)):
            options.add_session_config_entry(f"ep.context_{key}", item)
    session = runtime.InferenceSession(model, options, enable_fallback=False)
    elsewhere = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != provider)
    return session, [node.op_type for part in elsewhere for node in part.get_nodes()]


def qnn_session(
    model: str | bytes, device: str = QNN_SETTINGS["soc_model"], context: str = ""
) -> tuple[Any, list[str]]:
    plugin = import_module("onnxruntime_qnn")
    settings = QNN_SETTINGS | {"backend_path": plugin.get_qnn_htp_path(), "soc_model": device}
    return plugin_session(plugin, settings, model, context)


def qnn(model: str, feed: Feed | None, outputs: list[str], device: str) -> Any:
    session, left = qnn_session(model, device, "net.context.onnx" if feed is None else "")
    _require_none_on_the_cpu(set(left))
    return None if feed is None else lambda: session.run(outputs, feed)


def webgpu(model: str, feed: Feed | None, outputs: list[str], device: str) -> Any:
    """A software Vulkan driver counts as a device."""
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    session, left = plugin_session(import_module("onnxruntime_ep_webgpu"), {}, model)
    _require_none_on_the_cpu(set(left))
    return None if feed is None else lambda: session.run(outputs, feed)
