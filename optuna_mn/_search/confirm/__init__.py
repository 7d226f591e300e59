"""``confirm``: training a search's best trials again, as the enqueued trials of a second study."""
