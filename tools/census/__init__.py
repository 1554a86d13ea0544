"""`patch` on a tiny random model of everything in transformers and diffusers that rotates."""
