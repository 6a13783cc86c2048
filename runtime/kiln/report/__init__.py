"""One HTML file about runs, which needs no network and no script. Imports no torch."""
