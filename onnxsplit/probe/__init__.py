"""Learning by running a model: sample inputs, seeding, runtime types, profiles."""
