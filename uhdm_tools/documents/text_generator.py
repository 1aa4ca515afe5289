"""Random sentences from a context-free grammar, which resemble technical writing and rarely repeat."""

import re
from random import Random

_WORDS = {
    "noun": """model signal sample network layer method estimate surface sensor channel filter process structure pattern
        threshold baseline region gradient spectrum schedule budget market policy protocol cluster archive catalogue
        reservoir harvest turbine membrane orbit lattice molecule habitat forecast survey contract pipeline interface
        boundary coefficient exposure frequency inventory journey kernel landscape mixture outcome population quota
        response sequence trajectory variance workflow yield aperture battery climate density emission fibre glacier
        horizon isotope junction ledger module nutrient operator pressure query river sediment tariff vehicle window""",
    "adjective": """adaptive linear sparse robust annual regional thermal optical coastal dynamic uniform nonlinear
        spatial temporal seasonal stable noisy compact hybrid local global urban marginal partial periodic residual
        shallow dense efficient empirical frozen gradual hidden initial joint latent modular narrow open passive
        quarterly random smooth typical unbiased vertical weak weighted acoustic balanced chemical digital elastic""",
    "verb": """improve reduce predict control limit recover describe exceed follow support replace combine preserve
        measure explain shift extend remove balance govern absorb detect enable filter guide handle isolate link
        offset protect reflect stabilise track update validate weaken align bound shrink delay encode favour""",
    "adverb": """slightly consistently rarely often largely directly gradually sharply also clearly still only
        roughly reliably eventually typically""",
    "link": "of of of in for with from across under between without near along within after against",
}
_GRAMMAR = {kind: words.split() for kind, words in _WORDS.items()} | {
    "thing": ["<noun>", "<adjective> <noun>", "<adjective> <noun>", "<noun> <noun>"],
    "opening": ["However,", "In practice,", "By contrast,", "As a result,", "Finally,", "On average,", "Since then,"],
    "sentence": [
        "the <thing> <verb>s the <thing> <link> each <thing>.",
        "<opening> this <thing> <adverb> <verb>s the <thing> by <number>%.",
        "we <verb> the <thing> <link> the <thing>, which <verb>s its <thing> [<digit>].",
        "if the <thing> is <adjective>, the <noun> can <adverb> <verb> every <thing>.",
        "Table <digit> shows that one <thing> may <verb> another <link> the <thing>.",
        "<opening> no <thing> is <adjective> enough to <verb> the <thing> (see Section <digit>).",
        "to <verb> the <thing>, we first <verb> its <noun> and then <verb> the <thing>.",
        "both the <thing> and the <thing> <verb> about <number> units <link> the <noun>.",
        "it is not clear whether their <thing> <verb>s any <thing>, or <adverb> <verb>s it.",
    ],
    "point": [
        "the <thing> <verb>s each <thing>",
        "<verb> the <thing> <link> the <noun>",
        "<thing> up <number>% <link> the <thing>",
        "why <thing> <adverb> <verb>s the <noun>",
        "next step: <verb> every <thing>",
    ],
    "title": ["<thing> <link> <adjective> <noun>", "how to <verb> the <thing>", "<thing> and <thing>"],
}

# By the script's name: common characters, sampled to imitate text.
SCRIPTS = {
    "zh": "的一是在不了有和人这中大为上个国我以要他时来用们生到作地于出就分对成会可主发年动同工也能下过子说产种"
    "面而方后多定行学法所民得经十三之进着等部度家电力里如水化高自二理起小物现实加量都两体制机当使点从业本"
    "去把性好应开它合还因由其些然前外天四日那义事平形相全表间样与关各重新线内数正心反明看原又利比或但质气"
    "第向道命此变条只没结解问意建月公无系很情者最立代想已通并提直题程展五果料象员位入常文总",
    "ja": "のにはをたがでてとしれさあるいもすからなこうくりまっきおけそめつえよわアイウカクコシスタテトフラリル"
    "レロン日本人年大中出時行見月分後前生間上東今金高学外来気小長山話書名川水半電校語土木聞食車何南万毎白"
    "天火右読左休雨",
    "ko": "이다는의에을를하고가지기로한서은도사리자대수어인시나정일적있것들해전상아부과라제보주장구으화성소여만"
    "스원국문우경공면학동위",
}


class TextGenerator:
    """Generates English, or random words of `letters` for fonts of other scripts. Nouns and verbs stay English."""

    def __init__(self, rng: Random, letters: str = "") -> None:
        self._rng, self._letters = rng, letters
        self._space = "" if letters in (SCRIPTS["zh"], SCRIPTS["ja"]) else " "

    def sample_noun(self) -> str:
        return self._expand("<noun>")

    def sample_verb(self) -> str:
        return self._expand("<verb>")

    def sample_word(self) -> str:
        return self._generate("<noun>", 1)

    def sample_label(self) -> str:
        return self._generate("<thing>", 2)

    def sample_title(self) -> str:
        return self._generate("<title>", 4)

    def sample_bullet(self) -> str:
        return self._generate("<point>", 6)

    def sample_sentence(self) -> str:
        return self._generate("<sentence>", 11) + (
            "." if self._letters and self._space else "。" if self._letters else ""
        )

    def sample_paragraph(self, min_sentence_count: int = 3, max_sentence_count: int = 7) -> str:
        return self._space.join(
            self.sample_sentence() for _ in range(self._rng.randint(min_sentence_count, max_sentence_count))
        )

    def _generate(self, pattern: str, word_count: int) -> str:
        rng = self._rng
        if self._letters:
            return self._space.join("".join(rng.choices(self._letters, k=rng.randint(2, 4))) for _ in range(word_count))
        text = self._expand(pattern)
        return text[0].upper() + text[1:]

    def _expand(self, pattern: str) -> str:
        def fill_slot(slot: re.Match[str]) -> str:
            if slot[1] in ("digit", "number"):
                return str(self._rng.randint(1, 9) if slot[1] == "digit" else self._rng.randint(11, 989) / 10)
            return self._expand(self._rng.choice(_GRAMMAR[slot[1]]))

        return re.sub(r"<(\w+)>", fill_slot, pattern)
