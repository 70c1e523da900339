"""ONNX files without their weights: wire scan, external data, payloads."""
