"""The writer: building, describing, reading back and merging parts."""
