"""Live input: the link protocol, transports, vendor streams, GNSS and instrument profiles."""
