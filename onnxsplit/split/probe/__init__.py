"""Learning about a model by running it: sample inputs, onnxruntime's types, and profiles."""
