"""The guides' own blocks, so that the tests run what a reader would copy."""

from tests.docs.pages import ROOT, blocks_of


def block(page, containing, changes=None):
    """The one block with those words. `changes` maps its placeholders to what is used here."""
    (text,) = [found.text for found in blocks_of(ROOT / f"docs/guides/{page}.md") if containing in found.text]
    return changed(text, changes or {})


def changed(text, changes):
    for old, new in changes.items():
        assert old in text, text
        text = text.replace(old, new)
    return text
