"""Running the parts that a manifest describes, as a pipeline."""
