"""Trials of the built-in jobtap plugins, each under a scripted job manager."""
