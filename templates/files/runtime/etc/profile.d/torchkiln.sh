# /etc/profile has just replaced PATH, and platforms like to start commands with `bash -lc`.
if [ -n "${KILN_CONTAINER_PATH:-}" ]; then
    PATH=$KILN_CONTAINER_PATH
    unset KILN_CONTAINER_PATH
else
    PATH=/opt/conda/bin:/opt/cuda/bin:/usr/local/nvidia/bin:$PATH
fi
export PATH
