"""Treats numbers that take only a few distinct values as symbols, for the families on symbols."""
