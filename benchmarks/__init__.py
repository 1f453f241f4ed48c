"""Speed and memory targets, each beside a baseline from the same run. `make bench ONLY="hook stall"`."""
