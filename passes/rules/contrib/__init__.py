"""The operators of onnxruntime's tools, as the standard's."""
