"""Costs, the balancer and the choice of cuts."""
