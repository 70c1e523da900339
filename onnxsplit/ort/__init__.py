"""Devices, sessions, feeds and ports: all that touches onnxruntime."""
