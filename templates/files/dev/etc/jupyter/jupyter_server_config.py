"""Jupyter in a container: reachable through a published port, and never without a token."""

import os

# Jupyter takes an empty value, as an unset variable in a Compose file gives, for "no authentication".
if not os.environ.get("JUPYTER_TOKEN", "").strip():
    os.environ.pop("JUPYTER_TOKEN", None)

c = get_config()  # type: ignore[name-defined]  # noqa: F821
c.ServerApp.ip = "0.0.0.0"
c.ServerApp.allow_root = True
c.ServerApp.open_browser = False
c.ServerApp.terminado_settings = {"shell_command": ["/bin/bash"]}
