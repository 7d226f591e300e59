"""Opening a study, its snapshot, and write-behind."""
