"""Files in, figures out. No sockets and no processes."""
