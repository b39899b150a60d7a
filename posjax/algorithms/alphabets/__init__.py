"""Treats numbers that take few distinct values as symbols, so that methods for symbols apply."""
