"""The shell commands in the manual's pages.

`<!-- file: NAME -->` above a block makes it a file. `<!-- not run: REASON -->` above one leaves it to the parsers.
"""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDES = sorted([*ROOT.glob("docs/getting-started/*.md"), *ROOT.glob("docs/guides/*.md")])
PAGES = sorted([*ROOT.glob("docs/**/*.md"), *ROOT.glob("*.md")])
PROGRAMS = ("train", "kiln", "torchkiln")
_BLOCK = re.compile(r"(?:<!-- (file|not run): ([^\n]+?) -->\s*)?^( *)```(\w*)\n(.*?)^\3```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None
    is_run: bool

    def lines(self):
        return [line for line in self.text.replace("\\\n", " ").splitlines() if shlex.split(line, comments=True)]


def blocks_of(page):
    return [
        Block(language, textwrap.dedent(text), value if mark == "file" else None, language == "sh" and not mark)
        for mark, value, _, language, text in _BLOCK.findall(page.read_text())
    ]


def calls_in(line):
    """The arguments of our programs, also behind `docker run IMAGE`, `srun` or `torchkiln run --`."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if set(word) <= set(lexer.punctuation_chars) or word == "--":
            commands.append([])
        elif commands[-1] or word in PROGRAMS:
            commands[-1].append(word)
    return [command for command in commands if len(command) > 1]
