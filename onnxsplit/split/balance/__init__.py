"""The algorithms that divide work into even parts. They see only numbers, and never a model."""
