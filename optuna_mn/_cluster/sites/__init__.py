"""Finding a site's hosts and GPUs, and starting processes on them. It runs in the driver."""
