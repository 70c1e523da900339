"""What a model's inputs and outputs are, and the values that follow from that. It needs no onnx."""
