"""Tasks that ship with fedstride."""
