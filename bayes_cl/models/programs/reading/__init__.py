"""Fitting data to a program: the roles of its arguments, its structure, and what is refused."""
