"""The manifest, and files that appear whole or not at all."""
