"""The parts folder on disk: its manifest, its checksums, and writing it whole or not at all."""
