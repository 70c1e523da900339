"""The wing that runs the parts of a manifest. It imports onnx only for rare types and devices."""
