"""What runs on each host: an agent, and a supervisor for each rank."""
