"""Trials of what runs on a node or watches one: the shell, job-exec, the resource module and the overlay."""
