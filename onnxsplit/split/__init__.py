"""The wing that splits: `cuts` finds, `balance` balances, `plan` decides and `parts` writes."""
