"""Who is asked for what, and which answers count. No I/O."""
