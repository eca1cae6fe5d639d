"""Either scheduler between a scripted job manager and resource module, against a textbook model."""
