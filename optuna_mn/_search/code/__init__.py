"""The version of the code that a trial runs: a checksum for each of its parts."""
