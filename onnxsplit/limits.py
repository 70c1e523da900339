"""Limits on what is accepted, set far above what real models need."""

MAX_NODES = 2_000_000
"""Nodes in a model, counting those of subgraphs, and a function's once for each call."""

MAX_NESTING = 30
"""Subgraphs within subgraphs. protobuf itself stops at about 32."""

MAX_CALL_DEPTH = 100
"""Functions that call functions."""

MAX_SAMPLE_BYTES = 2**30
"""All the inputs of one generated sample."""

MAX_MESSAGE_BYTES = 2**31 - 1
"""One .onnx file, by protobuf's rules."""
