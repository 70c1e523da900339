"""Reading and writing ONNX files without loading their weights."""
