"""Rules that tell the two uses of "her" apart, and those of "his", from the neighbouring words."""

import re


def _as_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def _inflect_verbs(verbs: str) -> frozenset[str]:
    """Return `verbs` with the regular endings. The forms that are not words never match."""
    return frozenset(verb + ending for verb in verbs.split() for ending in ("", "s", "es", "d", "ed", "ing"))


# Words that cannot continue a noun phrase after a possessive determiner.
_FUNCTION_WORDS = _as_set("""
    a an the this that these those some any no another each either neither both all enough such
    my your his her its our their i you he she it we they me him us them himself herself
    something anything nothing everything someone anyone everyone
    what who whom whose which when where why how whether whenever wherever whatever
    and or but nor so yet because if unless although though while whereas since until till than as then
    to of in on at by for with from about into onto upon over under through throughout across along around against
    among between behind before after during without within toward towards despite via like near beside beyond
    up down out off away aside apart alone again anymore anyway anywhere here there now not never always often too also
    instead twice once today tomorrow tonight yesterday ago soon already just even ever
    is are was were be been am has have had do does did would could should can shall must may
""")
# "his" is nearly always a determiner, so words that can modify a noun ("his then wife") do not make it "hers".
_STANDALONE_FOLLOWERS = _FUNCTION_WORDS - _as_set(
    "then once now often never ever all off out up down near just not may"
)
# Words that start a noun phrase after a possessive, and otherwise complete the verb: "her back", "called her back".
_PARTICLE_VERBS = {
    "back": _inflect_verbs(
        "call pay paid bring brought take took send sent hold held win won want get got kiss love give gave"
    ),
    "home": _inflect_verbs(
        "drive drove driven take took taken bring brought walk send sent follow carry carried escort see"
    ),
    "well": _inflect_verbs("wish treat know knew known serve suit pay paid"),
}
# Verbs whose object pronoun is usually followed by a second object, an adjective or an infinitive.
_TWO_COMPLEMENT_VERBS = _inflect_verbs("""
    give gave given giving offer tell told teach taught grant award charge charging owe promise wish cost deny denied
    let letting help allow permit lend lent assure inform remind
""")
# Verbs that take either "her NOUN" or "her COMPLEMENT". The second reading needs a word of `_COMPLEMENTS`.
_CAUSATIVE_VERBS = _inflect_verbs("""
    make made making keep kept find found leave left leaving see saw seen hear heard watch consider prove treat like
    love get got have had set drive drove call
""")
_COMPLEMENTS = _as_set("""
    feel look go come say think want stop cry laugh smile wait stay leave sit stand walk run get take see know believe
    realize seem wonder speak sing happy sad angry mad safe warm busy alive awake dead sick ill nervous famous proud
    uncomfortable free guilty right wrong more less very sitting standing lying waiting crying
""")
_ADJECTIVES_IN_LY = _as_set("""
    family early only daily weekly monthly yearly quarterly nightly lovely lonely friendly elderly ugly silly holy
    likely lively timely untimely costly deadly curly ally belly reply supply assembly rally folly butterfly
""")

_NEXT_WORDS = re.compile(r"""(?:[^\S\n]+|[^\S\n]*\n[^\S\n]*)["'\u201c\u2018$<]?(\w[\w-]*)(?: (\w+))?""")
_COORDINATED_POSSESSIVE = re.compile(r"(?: or | and |/)(?:his|her) (?=\w)", re.IGNORECASE)
_MAX_VERB_LENGTH = 16


def resolve_her(text: str, start: int, end: int) -> str:
    """Return "him" if `text[start:end]` is the object pronoun "her", and "his" if it is the possessive."""
    following = _NEXT_WORDS.match(text, end)
    next_word = following[1].lower() if following else ""
    if following is None or next_word in _FUNCTION_WORDS:
        return "his" if text.startswith((" or h", "/h"), end) and _COORDINATED_POSSESSIVE.match(text, end) else "him"
    ends_phrase = following[2] is None or following[2].lower() in _FUNCTION_WORDS
    if ends_phrase and next_word.endswith("ly") and next_word not in _ADJECTIVES_IN_LY:
        return "him"
    verb = text[max(0, start - _MAX_VERB_LENGTH) : start].removesuffix(" ").rpartition(" ")[2].lower()
    if next_word in _PARTICLE_VERBS:
        is_object = verb in _PARTICLE_VERBS[next_word]
    elif next_word in _COMPLEMENTS and verb in _CAUSATIVE_VERBS:
        is_object = True
    else:
        is_object = verb in _TWO_COMPLEMENT_VERBS and next_word != "own"
    return "him" if is_object else "his"


def resolve_his(text: str, end: int) -> str:
    """Return "hers" if the "his" that ends at index `end` stands alone, and "her" if a noun phrase follows it."""
    following = _NEXT_WORDS.match(text, end)
    if following is not None and following[1].lower() not in _STANDALONE_FOLLOWERS:
        return "her"
    return "her" if _COORDINATED_POSSESSIVE.match(text, end) else "hers"
