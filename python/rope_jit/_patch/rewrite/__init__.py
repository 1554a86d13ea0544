"""Compiling a copy of a model's function in which some calls go through sites."""
