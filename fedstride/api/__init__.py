"""`fedstride.run` and `fedstride.simulate`: the commands of those names, called from Python."""
