"""Which slots each trial has used, and for how long."""
