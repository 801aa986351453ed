"""A model as bytes: their layout, their arithmetic and their files. No torch."""
