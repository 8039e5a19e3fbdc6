"""Text to words, as the 2018 release made them with ftfy, its own clean-up and spaCy's English rules.

All but `repair` is a `tokenizers` pipeline, so it runs in Rust and is saved in tokenizer.json. The rules depend on
letter case, so they are normalizers that insert a space (at `\\K`) before the text is lower-cased.
"""

import re

from tokenizers import Regex, normalizers, pre_tokenizers

_STANDARD = {"[\u02bc\u2018-\u201b´]": "'", "[\u201c-\u201f]": '"', "[—–―]": "-", "…": "...", r"\n\s+": "\n"}

# These are set apart wherever they stand. The rules below cut what lies between them and white space: a "chunk".
_APART_RUNS = r"-+|~+|/+|\\+|\|+"
_APART = r'!";?+,()*\[\]{}_'
_INSIDE = rf"[^\s\-~/\\|{_APART}]"
_START, _END = rf"(?<!{_INSIDE})", rf"(?!{_INSIDE})"

_QUOTES = "'`«»「」『』《》〈〉【】〔〕"
_MARKS = rf":<>#&¿¡·。、{_QUOTES}\p{{So}}"
_CURRENCY = "$£¥\u20a0-\u20bf"
_UNITS = "[kdcmnµ]?m[²³]?|ha|yd|in|ft|[kmµ]?g|t|lb|oz|kmh|mph|h?Pa|mbar|[kmgt]b|[KMGT]B?"
_ELLIPSIS = r"(?<!\.)\.\.++"
_PREFIX = rf"''|(?:US|[AC])\$|[{_MARKS}{_CURRENCY}§%=]|{_ELLIPSIS}"
_SUFFIX = (
    rf"[{_MARKS}]|'[sS]|{_ELLIPSIS}|(?<=[0-9\p{{Ll}}\p{{Lo}}%²{_MARKS}]|\p{{Lu}}\p{{Lu}}|°[FCK])\."
    rf"|(?<=[0-9])(?:[{_CURRENCY}%]|{_UNITS})"
)
_INFIX = rf"{_ELLIPSIS}|\p{{So}}|(?<=[\p{{Ll}}{_QUOTES}])\.(?=[\p{{Lu}}{_QUOTES}])|(?<=[\p{{L}}0-9])[:<>=](?=\p{{L}})"
_TAIL = rf"(?:{_SUFFIX}){{0,8}}{_END}"  # only suffixes are left of the chunk; bounded, to keep the time linear

# Words that keep their apostrophe or their full stop.
_ELIDED = "'(?:[sSd]|em|ll|re|nuff|bout|[cC](?:ause|os|oz|uz))"
_DROPPED_G = "[dD]oin [gG]oin [hH]avin [lL]ovin [nN][ou]thin [sS]omethin [oO]l"
_ABBREVIATIONS = r"""
    [a-zäöü] [ap]\.m [eE]\.g [iI]\.e v\.s vs Mr Mrs Ms Messrs Dr Prof Rev St Mt Jr Adm Gen Gov Rep Sen Bros [cC]o Corp
    Inc Ltd Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec Ak Ala Ariz Ark Calif Colo Conn Del Fla Ga Ia Id Ill Ind
    Kan Kans Ky La Mass Md Mich Minn Miss Mo Mont Neb Nebr Nev Okla Ore Pa Tenn Va Wash Wis
"""
_KEPT = "|".join(
    ["''"]
    + [rf"{_START}{word}'" for word in _DROPPED_G.split()]
    + [rf"{_START}{word}\." for word in _ABBREVIATIONS.split()]
)

# Only these stems lose their endings: "you" "'ll", but "John'll". The apostrophe is optional unless the two would
# spell "ill", "hell", "shell", "shed", "its", "well", "were" or "whore".
_ENDINGS = {
    "ai are ca could dare did do does had has have is may might must need ought sha should was were wo would": "n'?t",
    "could might must should would not i we who": "'?ve",
    "you they what when where why how there these those": "'?(?:ll|d|ve|re)",
    "i he she we": "'ll|'d",
    "i he we": "d",
    "it who that this": "'?(?:ll|d)",
    "we who": "'re",
    "i": "'?m",
    "he she who what when where why how there that this": "s",
    "can": "not",
    "gon": "na",
    "got": "ta",
    "c'm": "on",
}
_STEM = "|".join(
    f"(?:{'|'.join(f'[{stem[0]}{stem[0].upper()}]{stem[1:]}' for stem in stems.split())})(?=(?:{ending})(?:'ve)?{_END})"
    for stems, ending in _ENDINGS.items()
)

# Each rule opens with a look-ahead for its first character, which lets the engine skip the rest quickly.
_CUTS = [
    # After each prefix; \G is where the last cut fell.
    rf"(?=[{_MARKS}{_CURRENCY}§%=.UAC])(?:{_START}|\G)(?!{_ELIDED}{_TAIL})(?>{_PREFIX})\K(?={_INSIDE})",
    # Before each suffix.
    rf"(?=[{_MARKS}{_CURRENCY}%.])(?<={_INSIDE})(?=(?:{_SUFFIX})(?<!{_KEPT}){_TAIL})",
    # Before a unit, and in "5pm".
    rf"(?=[0-9])(?:[0-9]\K(?=(?:{_UNITS}){_TAIL})|{_START}(?:1[0-2]|[1-9])\K(?=[ap]m{_END}))",
    # Inside a contraction.
    rf"{_START}(?:{_STEM}|y'?(?=all{_END}))\K|(?:n't|'d|'ll)\K(?='ve{_END})",
    # Before an infix, and after it.
    rf"(?=[.:<>=\p{{So}}])(?:(?<={_INSIDE})(?!\G)(?=(?:{_INFIX})(?<!{_KEPT}))|(?:{_INFIX})\K)",
]

# ftfy would leave any other line to `_STANDARD`. An accented letter between ASCII characters is not mojibake.
_ACCENTED = "[àáä-öø-ÿ]"
_NEEDS_REPAIR = re.compile(rf"[^\t\n -~‘’“”—–…](?:(?<!{_ACCENTED})|(?<=[^\0-~].)|[^\0-~])|&#?\w+;")


def normalizer() -> normalizers.Normalizer:
    standard = [normalizers.Replace(Regex(pattern), text) for pattern, text in _STANDARD.items()]
    cuts = [normalizers.Replace(Regex(pattern), " ") for pattern in _CUTS]
    return normalizers.Sequence([normalizers.Strip(), *standard, *cuts, normalizers.Lowercase()])


def pre_tokenizer() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(rf"{_INSIDE}+|{_APART_RUNS}|[\n{_APART}]"), "removed", invert=True)


def repair(text: str) -> str:
    """Undo mojibake, HTML entities, ligatures and the like. ftfy is slow, so it sees only the lines that need it."""
    text = text.replace("\r\n", "\n")
    if not _NEEDS_REPAIR.search(text):
        return text
    import ftfy

    return "\n".join(ftfy.fix_text(line) if _NEEDS_REPAIR.search(line) else line for line in text.split("\n"))
