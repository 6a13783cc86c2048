"""Applies a plan and trains. Only `device.py` knows what kind of device it is."""
