"""The files that `fedstride init` copies."""
