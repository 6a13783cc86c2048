"""Common names of text, label and index columns."""

import re
import unicodedata


def _names(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


TEXT = _names(
    "text texts sentence review reviewtext content comment commenttext body tweet tweettext message document "
    "utterance texte texto testo tekst satz kommentar commentaire comentario avis "
    "文本 内容 评论 评论内容 评价内容 句子 正文 內容 評論"
)
LABEL = _names(
    "label labels class category target sentiment polarity intent topic emotion rating stars y "
    "klasse kategorie classe catégorie étiquette etiqueta categoría categoria etichetta "
    "标签 类别 分类 情感 標籤 類別 分類"
)
_INDEX = re.compile(r"id|idx|index|uuid|guid|unnamed\d+|indexlevel\d+|序号|编号|序號|編號")


def fold(name: str) -> str:
    """Normalizes a name, so that `Review Text` equals `review_text`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(fold(name)) is not None


def is_known(name: str) -> bool:
    return len(name) < 40 and (fold(name) in TEXT or fold(name) in LABEL or is_index(name))
