"""What releases have offered and stored, and how the package is built."""
