"""The calls of onnxruntime, and the devices, sessions, feeds and ports that they work with."""
