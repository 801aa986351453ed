"""fedstride, its peers and the floor, timed side by side on the same work."""
