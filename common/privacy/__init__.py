"""The primitives of differential privacy and secure aggregation."""
