"""The native engine: a C core that runs Programs and filter steps, and its binding."""
