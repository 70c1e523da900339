"""Working out the roles of a model's inputs and outputs, from its graph and with no run."""
