"""A small grammar of English sentences and their French translations.

Word for word fails on it: most adjectives follow their noun and agree with it, articles agree and
elide (l'homme), negation wraps the verb (n'aime pas) and turns an indefinite article into "de",
object pronouns come before the verb, and conjunctions elide (parce qu'il).
"""

import random
from typing import NamedTuple

from data.corpus import Pair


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


class Phrase(NamedTuple):
    english: list[str]
    french: list[str]
    plural: bool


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
    english, french = [noun.english[plural]], [noun.french[plural]]
    if rng.random() < 0.45:
        kinds = MOODS if noun in PEOPLE else COLOURS if noun in THINGS else MOODS + COLOURS
        adjective = rng.choice(kinds)
        english, french = [adjective.english, *english], [*french, agree(adjective, noun, plural)]
    leading = rng.random() < 0.3
    if leading:
        adjective = rng.choice(SIZES_AND_AGES)
        word = agree(adjective, noun, plural)
        if not (plural or noun.feminine) and starts_with_vowel(french[0]):
            word = adjective.french[4] if len(adjective.french) > 4 else word  # un vieil homme
        english, french = [adjective.english, *english], [word, *french]

    kind = rng.choice(["the", "the", "this"] + ([] if definite else ["a"]))
    if kind == "the":
        article = "the", "les" if plural else "la" if noun.feminine else "le"
    elif kind == "this" and plural:
        article = "these", "ces"
    elif kind == "this":
        masculine = "cet" if starts_with_vowel(french[0]) else "ce"
        article = "this", "cette" if noun.feminine else masculine
    elif plural:
        article = "any" if negated else "some", "de" if negated or leading else "des"
    else:
        singular = "de" if negated else "une" if noun.feminine else "un"
        article = "an" if english[0][0] in "aeiou" else "a", singular
    return Phrase([article[0], *english], [article[1], *french], plural)


def clause(rng: random.Random) -> tuple[list[str], list[str]]:
    noun, negated, kind = rng.choice(PEOPLE + ANIMALS), rng.random() < 0.3, rng.random()
    if rng.random() < 0.15:
        noun = rng.choice(PEOPLE)
        subject = Phrase(*((["she"], ["elle"]) if noun.feminine else (["he"], ["il"])), False)
    else:
        subject = noun_phrase(rng, noun, negated=False, definite=negated or kind < 0.15)
    plural = subject.plural
    english_rest, french_rest, pronoun = [], [], []
    if kind < 0.15:
        mood = rng.choice([mood for mood in MOODS if mood.english not in subject.english])
        english_verb = ["are" if plural else "is", *["not"] * negated]
        french_verb = "sont" if plural else "est"
        english_rest, french_rest = [mood.english], [agree(mood, noun, plural)]
    else:
        verb = rng.choice(INTRANSITIVE if kind < 0.3 else TRANSITIVE)
        english_verb, french_verb = [verb.english[plural]], verb.french[plural]
        if negated:
            english_verb = ["do" if plural else "does", "not", verb.english[True]]
        if kind > 0.88:
            english, french = rng.choice([("him", "le"), ("her", "la"), ("them", "les")])
            english_rest, pronoun = [english], [french]
        elif kind >= 0.3:
            # French likes and admires things by their definite article.
            definite = verb.french[0] in ("aime", "admire")
            things = THINGS + ANIMALS + ([] if verb.french[0] == "achète" else PEOPLE)
            english_rest, french_rest, _ = noun_phrase(
                rng, rng.choice(things), negated=negated, definite=definite
            )
    french_verbs = ["ne", *pronoun, french_verb, "pas"] if negated else [*pronoun, french_verb]
    return (
        subject.english + english_verb + english_rest,
        subject.french + french_verbs + french_rest,
    )


def write_french(words: list[str]) -> str:
    text = words[-1]
    for word in reversed(words[:-1]):
        elides = word in ELIDING and starts_with_vowel(text)
        text = f"{word[:-1]}'{text}" if elides else f"{word} {text}"
    return text


def sentence(rng: random.Random) -> Pair:
    english, french = clause(rng)
    if rng.random() < 0.4:
        conjunction = rng.choice(list(CONJUNCTIONS))
        more_english, more_french = clause(rng)
        english += [conjunction, *more_english]
        french += [*CONJUNCTIONS[conjunction].split(), *more_french]
    return " ".join(english), write_french(french)


def make_pairs(count: int, seed: int) -> list[Pair]:
    """`count` pairs in random order, no English sentence twice."""
    rng = random.Random(seed)
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        english, french = sentence(rng)
        pairs[english] = french
    return rng.sample(list(pairs.items()), count)
