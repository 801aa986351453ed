"""Addresses, credentials and gRPC plumbing."""
