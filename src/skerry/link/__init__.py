"""gRPC, credentials, and the link process that drives the protocol."""
