"""Which calls are worth a look. This sets what is rewritten, and never what is taken."""
