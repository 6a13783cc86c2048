"""Cell values and column names, normalized whichever format and locale stored them; and a column's statistics."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from kiln.settings.specs import Target

PAIR_NAMES = tuple(
    tuple(pair.split("+"))
    for pair in [
        "sentence1+sentence2",
        "sentencea+sentenceb",
        "text1+text2",
        "texta+textb",
        "text+textpair",
        "premise+hypothesis",
        "question1+question2",
        "question+sentence",
        "question+passage",
        "question+context",
        "question+answer",
        "query+passage",
        "query+document",
        "claim+evidence",
        "title+content",
        "title+text",
        "title+body",
        "title+description",
        "title+abstract",
        "句子1+句子2",
        "标题+内容",
        "标题+正文",
    ]
)
CHAT_NAMES = {
    role: tuple(listed.split())
    for role, listed in {
        "messages": "messages conversations conversation dialog dialogue chat 对话",
        "system": "system systemprompt systemmessage",
        "history": "history",
        "prompt": "instruction prompt question query problem input inputs user human 指令 问题 提问 输入",
        "input": "input 输入",
        "context": "context article passage",
        "choices": "choices options",
        "reasoning": "reasoningcontent reasoning thinking complexcot cot",
        "answer": "output completion response solution answer outputs targets assistant reply 输出 回答 答案 回复 "
        "generation",
        "chosen": "chosen chosenresponse responsechosen chosenmessages chosenanswer responsej",
        "rejected": "rejected rejectedresponse responserejected rejectedmessages rejectedanswer responsek",
        "tools": "tools functions",
        "options": "chattemplatekwargs",
    }.items()
}
"""The columns of a chat dataset, each by its names in the order of preference."""
ALL_CHAT_NAMES = frozenset(name for listed in CHAT_NAMES.values() for name in listed)
_FILE_OR_ID = re.compile(r"(image|img|file|photo|picture).*|.*(id|path)|idcode|fname")
_INDEX = re.compile(r"id|idx|index|uuid|guid|unnamed\d+|indexlevel\d+|序号|编号|序號|編號")

LIST = "\0"
"""No text holds it."""
SEPARATORS = re.compile("[,;|，；、]")
"""Between the labels of one cell."""
TRUTHS = {"0": False, "1": True, "false": False, "true": True}
_LONGEST_LIST = 5_000
_LARGEST_NUMBER = 1e18
"""Its square fits in float32."""
_NUMBER = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]+)?(?:[eE][+-][0-9]{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NARROW_DIGITS = str.maketrans("０１２３４５６７８９", "0123456789")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!"}
# Excel writes booleans in capitals, in the language of its menus.
_BOOLEANS = {
    **dict.fromkeys(("TRUE", "True", "true", "WAHR", "VRAI", "VERDADERO", "VERDADEIRO", "VERO", "WAAR"), "true"),
    **dict.fromkeys(("FALSE", "False", "false", "FALSCH", "FAUX", "FALSO", "ONWAAR"), "false"),
}

_LETTER = re.compile(r"[^\W\d_]")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_VALUES_MEASURED = 200


def _names(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


TEXT_NAMES = _names(
    "text texts sentence review reviewtext content comment commenttext body tweet tweettext message document "
    "utterance texte texto testo tekst satz kommentar commentaire comentario avis "
    "文本 内容 评论 评论内容 评价内容 句子 正文 內容 評論"
)
LABEL_NAMES = _names(
    "label labels class category target sentiment polarity intent topic emotion rating stars y "
    "klasse kategorie classe catégorie étiquette etiqueta categoría categoria etichetta "
    "标签 类别 分类 情感 標籤 類別 分類"
)
MORE_LABEL_NAMES = _names("tags genres categories topics classes goldlabel")
"""Taken only where no other column looks like labels."""
CLASS_NAMES = _names("class classes classid labelid category categoryid intent topic code icd 类别 分类 類別 分類")
"""The numbers in such a column are not quantities."""
QUANTITY_NAMES = _names("score similarity similarityscore relatednessscore price age value rating 分数 价格 年龄")
IMAGE_NAMES = _names(
    "image img imageid imagename imagepath file filename filepath fname path photo picture 图片 文件名"
)


def fold(name: str) -> str:
    """Normalizes a name, so that `Review Text` equals `review_text`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(fold(name)) is not None


def is_file_or_id(name: str) -> bool:
    return _FILE_OR_ID.fullmatch(fold(name)) is not None


def is_id(name: str) -> bool:
    """Also `qid`, `textID` and `image_id`."""
    return is_index(name) or re.search(r"^.?id$|[\W_](?i:id)$|[a-z](Id|ID)$|^(?i:id)[\W_]", name) is not None


def is_known(name: str) -> bool:
    return len(name) < 40 and (fold(name) in TEXT_NAMES or fold(name) in LABEL_NAMES or is_index(name))


def as_text(cell: object) -> str:
    """Empty for a missing value, and for a list or an object."""
    if isinstance(cell, str):
        if "\r" in cell:
            cell = cell.replace("\r\n", "\n").replace("\r", "\n")
        return cell.replace("\0", "").strip()
    if cell is None or isinstance(cell, list | dict) or cell != cell:  # NaN differs from itself
        return ""
    return str(cell)


def as_list_text(cell: object) -> str:
    """A short list of scalars as one string, with LIST before each item; or empty, for any other value."""
    if not isinstance(cell, list) or len(cell) > _LONGEST_LIST or any(isinstance(item, list | dict) for item in cell):
        return ""
    return LIST + LIST.join(as_label(text) for item in cell if (text := as_text(item)))


def as_number(label: str) -> float:
    """NaN for a label that is no number, or could be either of two, as 1,500."""
    try:
        return value if abs(value := float(label)) < _LARGEST_NUMBER and "_" not in label else math.nan
    except ValueError:
        return math.nan


class Label(str):
    spelling: str
    """The label as written in the file."""


@lru_cache(maxsize=1024)
def as_label(text: str) -> Label:
    label = Label(_canonical(text))
    label.spelling = unicodedata.normalize("NFC", text)
    return label


def _canonical(text: str) -> str:
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if not _NUMBER.fullmatch(text.translate(_NARROW_DIGITS)):
        return unicodedata.normalize("NFC", text)
    if _THOUSANDS.fullmatch(text := text.translate(_NARROW_DIGITS)):
        return text
    text = text.replace(",", ".")
    # Only an all-zero decimal part is dropped, since 1.1 and 1.10 may be the codes of two classes.
    return re.sub(r"\.0+$", "", str(float(text)) if "e" in text.lower() else text)


def is_scalar(text: str) -> bool:
    """A number or a boolean: neither a text nor the name of a column."""
    return text in _BOOLEANS or _NUMBER.fullmatch(text) is not None


def is_damaged(text: str) -> bool:
    """Bytes that did not decode leave a lone surrogate, as does half an emoji in JSON."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def fault_of(text: str) -> str | None:
    """Why this cell cannot be a text or a label, or None if it can."""
    if not text:
        return "is empty"
    if is_damaged(text):
        return "has bytes that are not valid in the file's encoding"
    if text in _SPREADSHEET_ERRORS:
        return f"is the spreadsheet error {text}"
    return None


@dataclass(frozen=True)
class Column:
    index: int
    name: str
    count: int
    """The number of non-empty cells."""
    distinct: int
    words: float
    """The mean number of words per cell."""
    numeric: bool
    numbers_rows: bool
    truths: frozenset[bool]
    """Which of 0 and 1 it holds. Empty unless nearly every cell is one of them."""
    is_list: bool
    may_be_spaced: bool
    """No cell has another separator, so spaces may be what separates its labels."""
    examples: tuple[str, ...]

    @classmethod
    def of(cls, index: int, name: str, values: list[str], *, headed: bool, is_list: bool = False) -> "Column":
        labels = [as_label(value[:100]) for value in values]
        truths = [TRUTHS[label] for label in labels if label in TRUTHS]
        measured = values[:: len(values) // _VALUES_MEASURED + 1]
        return cls(
            index=index,
            name=name,
            count=len(values),
            distinct=len(set(labels)),
            words=sum(map(_words, measured)) / max(1, len(measured)),
            numeric=sum(map(is_scalar, values)) > 0.9 * len(values),
            numbers_rows=is_index(name) or (headed and index == 0 and not name) or _counts_up(values),
            truths=frozenset(truths if len(truths) > 0.9 * len(labels) else ()),
            is_list=is_list,
            may_be_spaced=not any(map(SEPARATORS.search, values)),
            examples=tuple(measured),
        )

    @property
    def varied(self) -> bool:
        return self.distinct > self.count / 2

    @property
    def unique(self) -> bool:
        return self.distinct > 0.9 * self.count

    @property
    def title(self) -> str:
        return self.name or str(self.index + 1)

    def __str__(self) -> str:
        return repr(self.name) if self.name else f"column {self.index + 1}"


def _words(text: str) -> float:
    """Chinese, Japanese and Thai have no spaces, and about two characters per word."""
    spaced, characters = _UNSPACED.subn(" ", text[:1000])
    return characters / 2 + sum(_LETTER.search(word) is not None for word in spaced.split())


def _counts_up(values: list[str]) -> bool:
    if len(values) < 3 or not all(len(value) < 19 and value.isdecimal() for value in values):
        return False
    return list(map(int, values)) == list(range(int(values[0]), int(values[0]) + len(values)))


@dataclass(frozen=True)
class BadLabel:
    cause: str


def read_label(
    cells: Sequence[object], columns: list[Column], target: Target | None, *, at_spaces: bool
) -> str | BadLabel:
    """A list, or several columns, give a label that starts with LIST."""
    if len(columns) > 1:
        return _from_one_hot(cells, columns)
    cell = cells[columns[0].index]
    if isinstance(cell, list | dict):
        listed = as_list_text(cell) if columns[0].is_list or target == Target.LABEL_SET else ""
        return listed if listed and not is_damaged(listed) else BadLabel("its label is a list or an object")
    if not (text := as_text(cell)) and target == Target.LABEL_SET:
        return LIST
    if fault := fault_of(text):
        return BadLabel(f"its label {fault}")
    if target == Target.LABEL_SET:
        return as_list_text(split_labels(text, at_spaces=at_spaces))
    if target == Target.NUMBER and math.isnan(as_number(as_label(text))):
        return BadLabel(f"its label {text[:40]!r} is no plain number, without units or thousands separators")
    return as_label(text)


def split_labels(text: str, *, at_spaces: bool = False) -> list[str]:
    """Takes `a,b`, `a;b`, `a|b`, and a list as pandas, numpy or JSON writes it."""
    if text[0] + text[-1] in ("[]", "{}"):
        quoted = [one or other for one, other in re.findall(r"'([^']+)'|\"([^\"]+)\"", text)]
        return quoted or text[1:-1].replace(",", " ").split()
    parts = text.split() if at_spaces and not SEPARATORS.search(text) else SEPARATORS.split(text)
    return [part.strip() for part in parts if part.strip()]


def _from_one_hot(cells: Sequence[object], columns: list[Column]) -> str | BadLabel:
    present = []
    for column in columns:
        text = as_text(cells[column.index])
        # Where no cell says 0, people have left the cell empty for it.
        truth = TRUTHS.get(as_label(text)) if text or False in column.truths else False
        if truth is None:
            return BadLabel(f"its label {column} is {repr(text[:40]) if text else 'empty'}, and not 0 or 1")
        if truth:
            present.append(column.title)
    return LIST + LIST.join(present)
