"""What runs inside a user's unchanged script. `launch/site/sitecustomize.py` calls `hooks.py` at each import.

`hooks.py` attaches to torch, `watcher.py` reports the steps, and `tuner.py` and `loaders.py` apply the plan.
"""
