"""What rewritten functions call: sites, lazy tensors, and the launches that compute those."""
