"""A small grammar of English sentences and their French translations.

Word for word fails on it: most adjectives follow their noun and agree with it, articles agree and
elide (l'homme), negation wraps the verb (n'aime pas) and turns an indefinite article into "de",
object pronouns come before the verb, and conjunctions elide (parce qu'il).
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

from ka_examples.data.corpus import Pair


class Noun(NamedTuple):
    english: tuple[str, str]  # singular, plural
    french: tuple[str, str]
    feminine: bool


class Adjective(NamedTuple):
    english: str
    french: list[str]  # masculine, feminine, their plurals, and any masculine before a vowel


class Verb(NamedTuple):
    english: tuple[str, str]  # third person singular, plural
    french: tuple[str, str]


@dataclass(eq=False)  # a sentence can have two of "the", and each is itself
class Word:
    text: str
    source: "Word | None" = None  # the English word that a French one translates


class Phrase(NamedTuple):
    english: list[Word]
    french: list[Word]
    plural: bool = False


class Aligned(NamedTuple):
    """A sentence pair, with the grammar's own alignment."""

    english: list[str]
    french: list[str]  # an elided word ends with its apostrophe
    sources: list[int]  # for each French word, the position of the English one that it translates

    @property
    def pair(self) -> Pair:
        return " ".join(self.english), " ".join(self.french).replace("' ", "'")


def link(english: str, french: str) -> tuple[Word, Word]:
    word = Word(english)
    return word, Word(french, source=word)


def forms(entry: str, ending: str = "s") -> tuple[str, str]:
    """ "dog" is (dog, dogs), and "man/men" is (man, men)."""
    first, _, second = entry.partition("/")
    return first, second or first + ending


def nouns(masculine: str, feminine: str) -> list[Noun]:
    return [
        Noun(forms(english), forms(french), is_feminine)
        for is_feminine, entries in ((False, masculine), (True, feminine))
        for english, french in (entry.split("=") for entry in entries.split())
    ]


def adjectives(entries: str) -> list[Adjective]:
    """ "green=vert" is regular; an irregular one lists its forms."""
    result = []
    for english, french in (entry.split("=") for entry in entries.split()):
        feminine = french if french.endswith("e") else french + "e"
        regular = [french, feminine, french + "s", feminine + "s"]
        result.append(Adjective(english, french.split("/") if "/" in french else regular))
    return result


def verbs(entries: str) -> list[Verb]:
    pairs = (entry.split("=") for entry in entries.split())
    return [Verb(forms(english)[::-1], forms(french, "nt")) for english, french in pairs]


PEOPLE = nouns(
    "man/men=homme boy=garçon child/children=enfant doctor=médecin king=roi actor=acteur",
    "woman/women=femme girl=fille queen=reine actress/actresses=actrice nurse=infirmière",
)
ANIMALS = nouns(
    "dog=chien cat=chat bird=oiseau/oiseaux horse=cheval/chevaux elephant=éléphant",
    "cow=vache goat=chèvre mouse/mice=souris/souris owl=chouette spider=araignée",
)
THINGS = nouns(
    "book=livre tree=arbre boat=bateau/bateaux plane=avion hotel=hôtel hat=chapeau/chapeaux",
    "house=maison car=voiture apple=pomme school=école flower=fleur star=étoile",
)
# These few come before their noun; the other two lists follow it.
SIZES_AND_AGES = adjectives(
    "small=petit pretty=joli old=vieux/vieille/vieux/vieilles/vieil "
    "beautiful=beau/belle/beaux/belles/bel"
)
COLOURS = adjectives(
    "red=rouge green=vert blue=bleu black=noir yellow=jaune white=blanc/blanche/blancs/blanches "
    "grey=gris/grise/gris/grises"
)
MOODS = adjectives(
    "tired=fatigué sad=triste sick=malade calm=calme shy=timide "
    "happy=heureux/heureuse/heureux/heureuses"
)
TRANSITIVE = verbs(
    "see=voit/voient like=aime find=trouve watch/watches=regarde draw=dessine admire=admire "
    "hide=cache forget=oublie choose=choisit/choisissent buy=achète"
)
INTRANSITIVE = verbs("sleep=dort/dorment sing=chante arrive=arrive eat=mange wait=attend/attendent")
CONJUNCTIONS = {"and": "et", "but": "mais", "because": "parce que", "when": "quand"}
ELIDING = {"le", "la", "de", "ne", "que"}


def starts_with_vowel(french: str) -> bool:
    return french[0] in "aeiouéh"  # every h in this vocabulary is mute


def agree(adjective: Adjective, noun: Noun, plural: bool) -> str:
    return adjective.french[2 * plural + noun.feminine]


def noun_phrase(rng: random.Random, noun: Noun, *, negated: bool, definite: bool) -> Phrase:
    """`negated` is for the object of a negated verb, and `definite` rules out "a" and "some"."""
    plural = rng.random() < 0.35
    english, french = ([word] for word in link(noun.english[plural], noun.french[plural]))
    if rng.random() < 0.45:
        kinds = MOODS if noun in PEOPLE else COLOURS if noun in THINGS else MOODS + COLOURS
        adjective = rng.choice(kinds)
        before, after = link(adjective.english, agree(adjective, noun, plural))
        english, french = [before, *english], [*french, after]
    leading = rng.random() < 0.3
    if leading:
        adjective = rng.choice(SIZES_AND_AGES)
        word = agree(adjective, noun, plural)
        if not (plural or noun.feminine) and starts_with_vowel(french[0].text):
            word = adjective.french[4] if len(adjective.french) > 4 else word  # un vieil homme
        first, translated = link(adjective.english, word)
        english, french = [first, *english], [translated, *french]

    kind = rng.choice(["the", "the", "this"] + ([] if definite else ["a"]))
    if kind == "the":
        article = "the", "les" if plural else "la" if noun.feminine else "le"
    elif kind == "this" and plural:
        article = "these", "ces"
    elif kind == "this":
        masculine = "cet" if starts_with_vowel(french[0].text) else "ce"
        article = "this", "cette" if noun.feminine else masculine
    elif plural:
        article = "any" if negated else "some", "de" if negated or leading else "des"
    else:
        singular = "de" if negated else "une" if noun.feminine else "un"
        article = "an" if english[0].text[0] in "aeiou" else "a", singular
    first, translated = link(*article)
    return Phrase([first, *english], [translated, *french], plural)


def one_word(english: str, french: str) -> Phrase:
    word, translated = link(english, french)
    return Phrase([word], [translated])


def clause(rng: random.Random) -> Phrase:
    noun, negated, kind = rng.choice(PEOPLE + ANIMALS), rng.random() < 0.3, rng.random()
    if rng.random() < 0.15:
        noun = rng.choice(PEOPLE)
        subject = one_word("she", "elle") if noun.feminine else one_word("he", "il")
    else:
        subject = noun_phrase(rng, noun, negated=False, definite=negated or kind < 0.15)
    plural = subject.plural
    rest, pronoun, (negation, ne) = Phrase([], []), Phrase([], []), link("not", "ne")
    if kind < 0.15:
        said = [word.text for word in subject.english]
        mood = rng.choice([mood for mood in MOODS if mood.english not in said])
        english, french = link("are", "sont") if plural else link("is", "est")
        english_verbs = [english, *[negation] * negated]
        rest = one_word(mood.english, agree(mood, noun, plural))
    else:
        verb = rng.choice(INTRANSITIVE if kind < 0.3 else TRANSITIVE)
        english, french = link(verb.english[plural or negated], verb.french[plural])
        english_verbs = [*[Word("do" if plural else "does"), negation] * negated, english]
        if kind > 0.88:
            pronoun = one_word(*rng.choice([("him", "le"), ("her", "la"), ("them", "les")]))
        elif kind >= 0.3:
            # French likes and admires things by their definite article.
            definite = verb.french[0] in ("aime", "admire")
            things = THINGS + ANIMALS + ([] if verb.french[0] == "achète" else PEOPLE)
            rest = noun_phrase(rng, rng.choice(things), negated=negated, definite=definite)
    french_verbs = [*pronoun.french, french]
    if negated:
        french_verbs = [ne, *french_verbs, Word("pas", source=negation)]
    return Phrase(
        subject.english + english_verbs + pronoun.english + rest.english,
        subject.french + french_verbs + rest.french,
    )


def elide(words: list[str]) -> list[str]:
    return [
        f"{word[:-1]}'" if word in ELIDING and following and starts_with_vowel(following) else word
        for word, following in zip(words, [*words[1:], ""], strict=True)
    ]


def sentence(rng: random.Random, clauses: int | None = None) -> Aligned:
    """Of one or two clauses, unless told."""
    english, french, _ = clause(rng)
    for _ in range(rng.random() < 0.4 if clauses is None else clauses - 1):
        conjunction, more = Word(rng.choice(list(CONJUNCTIONS))), clause(rng)
        english += [conjunction, *more.english]
        french += [Word(text, conjunction) for text in CONJUNCTIONS[conjunction.text].split()]
        french += more.french
    return Aligned(
        [word.text for word in english],
        elide([word.text for word in french]),
        [english.index(word.source) for word in french if word.source],
    )


def make_sentences(count: int, seed: int | str) -> list[Aligned]:
    """`count` pairs in random order, no English sentence twice."""
    rng = random.Random(seed)
    made: dict[tuple[str, ...], Aligned] = {}
    while len(made) < count:
        aligned = sentence(rng)
        made[tuple(aligned.english)] = aligned
    return rng.sample(list(made.values()), count)


def make_pairs(count: int, seed: int) -> list[Pair]:
    return [aligned.pair for aligned in make_sentences(count, seed)]
