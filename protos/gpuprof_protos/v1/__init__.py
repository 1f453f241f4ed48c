"""Version 1 of the gRPC services. Regenerate with `make protos`."""
