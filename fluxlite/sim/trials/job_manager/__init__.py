"""Trials of the job manager, among a scheduler, nodes and other modules that do only what they are told."""
