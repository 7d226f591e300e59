"""Running one trial on its ranks. Nothing here knows about a database."""
