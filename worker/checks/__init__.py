"""What `fedstride check` tries at a site. No check changes the site's state."""
