"""The balancer, which sees numbers only."""
