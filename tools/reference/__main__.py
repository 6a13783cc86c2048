from tools.reference.pages import stale_pages
from tools.reference.source import ROOT

for path, text in stale_pages().items():
    path.write_text(text, encoding="utf-8")
    print(f"wrote {path.relative_to(ROOT)}")
