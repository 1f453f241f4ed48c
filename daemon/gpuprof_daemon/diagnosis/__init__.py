"""Rules that find stragglers, slowdowns and hangs in the vitals of a job's ranks."""
