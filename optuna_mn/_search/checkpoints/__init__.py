"""The trials' checkpoint folders: where each is, and when it is deleted."""
