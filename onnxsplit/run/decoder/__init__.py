"""Running a decoder step by step: its KV cache, prefill in chunks, and decoding in batches."""
