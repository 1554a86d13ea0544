"""Showing what one call computes, from the operators that it runs on tensors without data."""
