"""One file a contender, with functions that start it on some work and measure it."""
