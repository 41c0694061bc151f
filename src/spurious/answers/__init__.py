"""Parsing a model's reply into a normalized answer."""
