"""gRPC streams to a Triton server, and one adapter for each wire dialect."""
