"""Treats items that take few distinct values as symbols, so that the methods for symbols apply."""
