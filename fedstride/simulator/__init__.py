"""`fedstride simulate`: the coordinator's and the workers' own code, with no network between."""
