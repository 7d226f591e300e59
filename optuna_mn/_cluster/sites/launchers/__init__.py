"""The ways of starting one process on each of some slots: a trial's, or one for an agent."""
