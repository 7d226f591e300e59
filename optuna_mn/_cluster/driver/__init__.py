"""What runs in the driver: the process that called ``optimize``."""
