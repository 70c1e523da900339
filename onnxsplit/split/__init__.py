"""The wing that splits: `cuts` finds, `balance` balances, `plan` decides and `parts` writes.

It thinks in *tasks*: the nodes that compute on the model's inputs. Each goes to exactly one part.
Weights, and the nodes that only prepare them, go with the tasks that read them.
"""
