"""Building the parts of a model, describing them in a manifest, reading them and merging them."""
