"""Trials: one core alone, with scripted neighbours, compared after every move with an exact model."""
