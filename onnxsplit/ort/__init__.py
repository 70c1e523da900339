"""What wraps onnxruntime: devices, sessions, feeds and ports."""
