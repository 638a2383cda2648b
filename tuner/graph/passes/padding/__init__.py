"""Spares a model the tokens that pad its sequences.

It goes by what the layers compute. `axes` finds the axes of the batch and of the positions, and
`masks` the conditions under which a position adds nothing to a sum or a maximum. From those,
`spans` makes the layers that find, at each call, the part of each sequence that matters. `kernels`
restricts a layer to that part, and `trim` decides which layers can be.

The kept tokens lie end to end. A layer that treats each by itself takes them all as one long
sequence, and any other layer runs once for each sequence. A trimmed layer runs with the schedule of
the whole one, so it has no task of its own.
"""
