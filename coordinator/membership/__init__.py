"""The authority, the sites and their invitations, which outlast a run."""
