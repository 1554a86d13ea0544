"""Derive the rows of models/ from the installed libraries, and check them against those."""
