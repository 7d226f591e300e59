"""What runs on each host, in the process that a launcher starts for each rank."""
