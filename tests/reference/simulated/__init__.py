"""A Monte Carlo for each term of the budget, in a function of the term's name.

Each is given the term's own function. It makes the roundings that the term models and yields
pairs of errors and sigmas: first for the regime that the term exists for, then for any others.
"""
