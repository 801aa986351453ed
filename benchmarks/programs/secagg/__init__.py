"""The work under Flower's SecAgg+. Each program reads it from the file `work`."""
