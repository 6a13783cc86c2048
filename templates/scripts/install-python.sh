#!/bin/sh
# Installs /context/packages as /opt/conda with no network, and leaves the layer in /out.
set -eu
umask 022
if [ -e /opt/conda ]; then
    echo "error: the base image already has /opt/conda, where the locked Python goes. Use a base without one." >&2
    exit 1
fi
chmod 755 /context/micromamba
{
    echo @EXPLICIT
    for package in /context/packages/*; do echo "file://$package"; done
} >/context/explicit.txt
/context/micromamba create --yes --quiet --offline --no-rc --always-copy --no-pyc \
    --root-prefix /context/mamba --prefix /out/opt/conda --relocate-prefix /opt/conda --file /context/explicit.txt
/out/opt/conda/bin/python -B /context/finish_python.py
rm -rf /context/mamba
