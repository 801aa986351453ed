"""The built-in algorithms other than FedAvg and `stride`, written as a user's own would be."""
