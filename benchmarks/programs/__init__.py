"""What the contenders run as separate processes, each in its own environment."""
