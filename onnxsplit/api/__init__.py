"""One file for each public call."""
