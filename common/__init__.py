"""What the coordinator and its workers share."""
