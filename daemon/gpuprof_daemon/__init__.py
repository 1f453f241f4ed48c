"""The node: discovery, the node service, the coordinator, stored captures and metrics."""
