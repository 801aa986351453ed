"""The site's own record of its jobs, and of all that left it."""
