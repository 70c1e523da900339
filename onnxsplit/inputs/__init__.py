"""The roles of a model's inputs and outputs, and the feeds that follow from them, without onnx."""
