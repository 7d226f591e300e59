"""Running a finished trial again, outside the study."""
