"""A model and its data, each read in one way for every entry point.

A `StateSpaceModel` is the user's own, and can be edited. Its `Definition` is a record of it at one moment, and a
`CompiledModel` is that with its functions captured, as stages. `Readings` are the checked data for those stages.
"""
