"""One trial at a time: starting it, answering its calls, and storing its end."""
