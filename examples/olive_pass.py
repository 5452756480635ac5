"""An Olive pass that runs `onnxlower.compile`. Its `options` are the arguments of that."""

import os
from pathlib import Path

os.environ.setdefault("OLIVE_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from olive.model import ONNXModelHandler
from olive.model.utils import resolve_onnx_path
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam

import onnxlower


class OnnxLower(Pass):
    """Lower a model until a target accepts it, and validate the result."""

    @classmethod
    def _default_config(cls, accelerator_spec):
        return {
            "target": PassConfigParam(type_=str, required=True, description="A target's name or file."),
            "options": PassConfigParam(type_=dict, default_value={}, description="For onnxlower.compile."),
        }

    def _run_for_config(self, model, config, output_model_path):
        output = resolve_onnx_path(output_model_path, Path(model.model_path).name)
        onnxlower.compile(model.model_path, output, target=config.target, **config.options)
        return ONNXModelHandler(output)
