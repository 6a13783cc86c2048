"""Callbacks for Transformers, TRL and Lightning. Each module imports its library, and this package imports none."""
