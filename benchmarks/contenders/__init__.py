"""One file a contender, each with `measure(work, folder) -> Measurement`."""
