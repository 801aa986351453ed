"""What a job learns before it trains, from questions whose answers add up over the sites."""
