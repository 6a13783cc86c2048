"""A self-contained HTML report on runs, with no network access and no JavaScript. Imports no torch."""
