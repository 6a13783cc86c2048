"""Common names of text, image, label and index columns, folded."""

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
MORE_LABELS = _names("tags genres categories topics classes goldlabel")
"""Taken only where no other column looks like labels."""
CLASS = _names("class classes classid labelid category categoryid intent topic code icd 类别 分类 類別 分類")
"""The numbers in such a column are not quantities."""
QUANTITY = _names("score similarity similarityscore relatednessscore price age value rating 分数 价格 年龄")
IMAGE = _names("image img imageid imagename imagepath file filename filepath fname path photo picture 图片 文件名")
PAIRS = tuple(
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
CHAT = {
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
OF_CHAT = frozenset(name for listed in CHAT.values() for name in listed)
_FILE_OR_ID = re.compile(r"(image|img|file|photo|picture).*|.*(id|path)|idcode|fname")
_INDEX = re.compile(r"id|idx|index|uuid|guid|unnamed\d+|indexlevel\d+|序号|编号|序號|編號")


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
    return len(name) < 40 and (fold(name) in TEXT or fold(name) in LABEL or is_index(name))
