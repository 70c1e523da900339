"""What a model is tried on: the caller's workload, made-up samples, and the memory for those."""
