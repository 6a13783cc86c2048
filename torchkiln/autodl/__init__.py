"""Rents AutoDL's Pro instances through its API."""
