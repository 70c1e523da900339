"""The wing that runs the parts of a manifest. It needs onnxruntime, and not onnx."""
