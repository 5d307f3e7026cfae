"""The Program: the form in which both engines run a function, and what can be read from it."""
