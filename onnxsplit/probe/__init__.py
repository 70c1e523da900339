"""Learning by running a model: sample inputs, onnxruntime's types, profiles."""
