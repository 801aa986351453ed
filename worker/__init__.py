"""The worker: it trains each global on the data of one site."""
