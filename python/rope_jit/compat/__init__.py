"""Drop-ins for other libraries' rotary functions, one module for each library.

Each keeps the name, arguments and return type of what it replaces, and only translates them for
`rope_jit.apply`.
"""
