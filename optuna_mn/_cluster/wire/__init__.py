"""The connections between the driver and its hosts, and the messages of both sides."""
