"""Ten public training scripts, unchanged: plain, under `train --out`, with `--optimize`, and tuned by hand."""
