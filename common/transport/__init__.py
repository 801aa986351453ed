"""Addresses, credentials, gRPC plumbing and the WebSocket tunnel."""
