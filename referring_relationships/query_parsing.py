"""Parses a query, either "person,ride,horse" or English such as "a person riding a horse"."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from data.errors import InputError, format_suggestions
from data.vocabulary import LabelMap
from referring_relationships import predicate_synonyms as tables
from referring_relationships.config import UNKNOWN, split_query

MAX_QUERY_LENGTH = 300
MIN_COSINE_SIMILARITY = 0.65
"""Chosen with MiniLM on 76 phrases: "fixing" is 0.80 from "repair", "starving" 0.62 from "eat"."""

_MAX_PREDICATE_WORDS = 8
_IRREGULAR_PLURALS = {"people": "person", "men": "man", "women": "woman", "children": "child"}
_SUFFIX_RULES = (
    (r"(..)(?:ing|ed)$", r"\1"),
    (r"(..)(?:ing|ed)$", r"\1e"),
    (r"(.)\1(?:ing|ed)$", r"\1"),
    (r"ie[sd]$", "y"),
    (r"([sxzho])es$", r"\1"),
    (r"(..[^s])s$", r"\1"),
)

type EmbedNames = Callable[[Sequence[str]], np.ndarray]


class ParsedQuery(NamedTuple):
    """A triplet. `notice` is a sentence for the user if the predicate or the roles were changed."""

    subject: str
    predicate: str
    object: str
    notice: str | None


def parse_query(
    text: str,
    predicates: LabelMap,
    classes: LabelMap | None = None,
    embed_names: EmbedNames | None = None,
) -> ParsedQuery:
    """Returns the triplet in `text`, whose predicate is an entry of `predicates`.

    Args:
        classes: the closed vocabulary of entities, or None to accept free text.
        embed_names: returns unit vectors. It is called only after every table lookup has failed,
            because loading an encoder is slow.
    """
    text = _normalize_query(text)
    if "," in text:
        subject, phrase, object_ = split_query(text)
        if classes is None and (index := predicates.find_id(phrase)) is not None:
            return ParsedQuery(subject, predicates[index], object_, None)
    else:
        subject, phrase, object_ = _split_sentence(text, predicates, classes)
    predicate, is_passive, notice = _resolve_predicate(phrase, predicates, embed_names)
    subject, object_ = (_resolve_entity(entity, classes) for entity in (subject, object_))
    if is_passive:
        subject, object_ = object_, subject
    return ParsedQuery(subject, predicate, object_, notice)


def parse_wildcard_query(
    text: str, predicates: LabelMap, embed_names: EmbedNames | None = None
) -> ParsedQuery:
    """Like `parse_query` with free-text entities, but any one part may be "?" or "*".

    That part is `UNKNOWN` in the result.
    """
    text = re.sub(r"(?<![^\s,])\*(?![^\s,])", UNKNOWN, _normalize_query(text))
    if len(re.findall(r"(?<![^\s,])\?(?![^\s,])", text)) > 1:
        raise InputError(f"The query {text!r} has several wildcards. Name at least two parts.")
    subject, phrase, object_ = split_query(text) if "," in text else text.partition(f" {UNKNOWN} ")
    if phrase.strip() == UNKNOWN and _strip_entity(subject):
        return ParsedQuery(
            _resolve_entity(subject, None), UNKNOWN, _resolve_entity(object_, None), None
        )
    return parse_query(text, predicates, None, embed_names)


def _normalize_query(text: str) -> str:
    if len(text) > MAX_QUERY_LENGTH:
        raise InputError(f"The query has {len(text)} characters; the limit is {MAX_QUERY_LENGTH}.")
    text = " ".join(text.split())
    if not text:
        raise InputError('The query is empty. Specify one such as "person riding a horse".')
    return text


@functools.lru_cache(maxsize=4096)
def _get_base_forms(word: str) -> frozenset[str]:
    """Returns `word` and its possible base forms. Invalid ones ("rid") rarely match any name."""
    stems = (re.sub(pattern, replacement, word) for pattern, replacement in _SUFFIX_RULES)
    return frozenset([word, *stems, *tables.IRREGULAR_FORMS.get(word, ())])


@functools.lru_cache(maxsize=4096)
def _normalize_phrase(phrase: str) -> tuple[str, ...]:
    """Returns the words of a predicate without articles, auxiliaries and filler words."""
    ignored_words = tables.ARTICLES | tables.AUXILIARIES
    words = [word for word in phrase.lower().replace("_", " ").split() if word not in ignored_words]
    text = re.sub(r"\b(?:(?:to|on|at) )?(left|right)(?: side)?(?: of|$)", r"\1 of", " ".join(words))
    return tuple(re.sub(r"(?<=\bnext) to\b| down(?= on$)", "", text).split())


def _find_phrase(phrase: str, names: Iterable[str]) -> str | None:
    """Returns the name that equals `phrase` up to inflection and filler words."""
    words = _normalize_phrase(phrase)
    matches = [
        name
        for name in names
        if len(name_words := _normalize_phrase(name)) == len(words) > 0
        and _get_base_forms(words[0]) & _get_base_forms(name_words[0])
        and words[1:] == name_words[1:]
    ]
    return min(matches, key=lambda name: _normalize_phrase(name) != words, default=None)


def _find_predicate(phrase: str, predicates: LabelMap) -> str | None:
    """Returns the predicate with the same meaning as `phrase`, which needs no notice."""
    if (index := predicates.find_id(phrase)) is not None:
        return predicates[index]
    if predicate := _find_phrase(phrase, predicates):
        return predicate
    verb, *particles = _normalize_phrase(phrase) or ("",)
    base_form = _find_phrase(verb, tables.OPTIONAL_PREPOSITIONS)
    if base_form is None:
        return None
    suffixes = ["", *tables.OPTIONAL_PREPOSITIONS[base_form]]
    if " ".join(particles) not in suffixes:
        return None
    return _find_first((f"{verb} {suffix}" for suffix in suffixes), predicates)


def _find_first(phrases: Iterable[str], predicates: LabelMap) -> str | None:
    return next(filter(None, (_find_phrase(phrase, predicates) for phrase in phrases)), None)


def _get_synonyms(phrase: str) -> list[str]:
    return tables.SYNONYMS.get(_find_phrase(phrase, tables.SYNONYMS) or "", [])


def _is_preposition(words: Sequence[str]) -> bool:
    initial_words = tables.PREPOSITIONS | tables.PREPOSITION_PREFIXES
    return (
        bool(words)
        and words[0] in initial_words
        and words[-1] in tables.PREPOSITIONS
        and set(words) <= initial_words | tables.POSITION_NOUNS | tables.ARTICLES
    )


def _find_substitute(
    phrase: str, predicates: LabelMap, embed_names: EmbedNames | None
) -> str | None:
    """Returns a synonym, else the preposition alone, else the verb with the nearest embedding."""
    verb, *particles = words = _normalize_phrase(phrase) or ("",)
    candidates = list(_get_synonyms(phrase))
    is_verb = verb not in tables.PREPOSITIONS | tables.PREPOSITION_PREFIXES
    preposition = re.sub(r"\bnext$", "next to", " ".join(particles))
    if is_verb and _is_preposition(preposition.split()):
        prepositions = [preposition, *_get_synonyms(preposition)]
        candidates += [f"{verb} {name}" for name in prepositions]
        if not _get_base_forms(verb) & tables.DIRECTIONAL_VERBS:
            candidates += prepositions
    if predicate := _find_first(candidates, predicates):
        return predicate
    # Embeddings rank opposite prepositions as similar ("shorter than" is 0.79 from "taller than",
    # "off" 0.57 from "on"), so they only compare a single verb with single verbs.
    verbs = [name for name in predicates if " " not in name and name not in tables.PREPOSITIONS]
    if embed_names is None or not verbs or not is_verb or len(words) > 1 or not verb:
        return None
    vectors = embed_names([verb, *verbs])
    similarities = vectors[1:] @ vectors[0]
    nearest = verbs[int(similarities.argmax())]
    is_antonym = verb.startswith(("un", "dis")) or any(
        _find_phrase(first, tables.ANTONYMS.get(base_form, ()))
        for first, second in ((verb, nearest), (nearest, verb))
        for base_form in _get_base_forms(second.lower())
    )
    return nearest if similarities.max() >= MIN_COSINE_SIMILARITY and not is_antonym else None


def _reject_negation(phrase: str) -> None:
    for word in phrase.lower().split():
        if word in tables.NEGATIONS or re.search(r"n\Wt$", word):
            raise InputError(f"The negation {word!r} is unsupported. State what is in the image.")


def _resolve_predicate(
    phrase: str, predicates: LabelMap, embed_names: EmbedNames | None
) -> tuple[str, bool, str | None]:
    """Returns the predicate, whether `phrase` is in the passive voice, and the notice."""
    if predicate := _find_predicate(phrase, predicates):
        return predicate, False, None
    _reject_negation(phrase)
    verb, *particles = _normalize_phrase(phrase) or ("",)
    is_passive = (
        (verb.endswith("ed") or verb in tables.IRREGULAR_PARTICIPLES)
        and (particles == ["by"] or (verb == "covered" and particles in (["in"], ["with"])))
        and not _get_base_forms(verb) & tables.INTRANSITIVE_VERBS
    )
    active_phrase = verb if is_passive else phrase
    predicate = _find_predicate(active_phrase, predicates) or _find_substitute(
        active_phrase, predicates, embed_names
    )
    if predicate is None:
        raise InputError(f"Unknown predicate {phrase!r}. {format_suggestions(phrase, predicates)}")
    if is_passive:
        reason = f'is passive, so "{predicate}" is used with the subject and object swapped'
    else:
        reason = f'is unknown, so "{predicate}" is used'
    return predicate, is_passive, f'The predicate "{phrase}" {reason}.'


def _strip_entity(entity: str) -> str:
    """Removes the leading article and final punctuation, but keeps the `UNKNOWN` placeholder."""
    entity = re.sub(r"^(?:an?|the)(?: |$)", "", entity, flags=re.IGNORECASE)
    return entity.rstrip(".!?;: ") or (UNKNOWN if entity.startswith(UNKNOWN) else "")


def _find_class(entity: str, classes: LabelMap | None) -> str | None:
    """Tries the exact name first, because "glasses" and "glass" can both be classes."""
    if classes is None:
        return None
    name = _strip_entity(entity).lower()
    plural_rules = (("s$", ""), ("es$", ""), ("ies$", "y"), ("ves$", "f"), ("ves$", "fe"))
    singulars = [re.sub(pattern, replacement, name) for pattern, replacement in plural_rules]
    for candidate in (entity, name, *singulars, _IRREGULAR_PLURALS.get(name, name)):
        if (index := classes.find_id(candidate)) is not None:
            return classes[index]
    return UNKNOWN if name == UNKNOWN else None


def _resolve_entity(entity: str, classes: LabelMap | None) -> str:
    if class_name := _find_class(entity, classes):
        return class_name
    _reject_negation(entity)
    if not (name := _strip_entity(entity)):
        raise InputError(
            f'The query has no subject or no object. Use "{UNKNOWN}" if it is unknown.'
        )
    return name if classes is None else classes[classes.get_id(name)]


def _rank_span(
    words: list[str], start: int, end: int, predicates: LabelMap, has_known_subject: bool
) -> int | None:
    """Returns how reliably `words[start:end]` is the predicate (0 is best), or None if it isn't."""
    first_word, previous_word = words[start], words[start - 1] if start else ""
    next_word = words[end] if end < len(words) else ""
    base_forms = _get_base_forms(first_word)
    is_plural = first_word.endswith("s") and not (start and first_word in tables.IRREGULAR_FORMS)
    is_noun = first_word in tables.NOUNS or (is_plural and bool(base_forms & tables.NOUNS))
    if {first_word, words[end - 1]} & (tables.ARTICLES | tables.AUXILIARIES):
        return None
    if is_noun and not start:
        return None
    phrase = " ".join(words[start:end])
    is_known = bool(_find_predicate(phrase, predicates) or _get_synonyms(phrase))
    if _is_preposition(words[start:end]):
        return 3 if phrase == "of" else 1  # "cup of tea on a table" is about "on".
    if previous_word in tables.ADJECTIVES and not is_known:
        return None
    if is_known:
        return 2 if is_noun or previous_word in tables.ADJECTIVES else 0
    is_verb = not is_noun and bool(
        re.search(r"..(?:ing|ed)$", first_word)
        or first_word in tables.IRREGULAR_FORMS
        or base_forms & (tables.INTRANSITIVE_VERBS | tables.DIRECTIONAL_VERBS)
        or (first_word.endswith("s") and _find_predicate(first_word, predicates))
        or (first_word.endswith("s") and has_known_subject)
    )
    if end - start > 1:
        is_predicate = (is_verb and start > 0) or words[end - 1] == "than"
        return 1 if is_predicate and _is_preposition(words[start + 1 : end]) else None
    if start and next_word in tables.ARTICLES:
        return 1 if is_verb else 4
    return 4 if start and next_word and (is_verb or has_known_subject or len(words) == 3) else None


def _split_sentence(
    text: str, predicates: LabelMap, classes: LabelMap | None
) -> tuple[str, str, str]:
    """Returns the subject, predicate and object phrases; a missing entity is an empty string.

    Many words are both nouns and predicates, so all spans are compared: by the number of known
    classes that they leave as entities, then by length if they overlap, then by `_rank_span`.
    """
    tokens = text.split()
    words = [token.lower().rstrip(".!?;:") or token for token in tokens]
    candidates = []
    for start, end in itertools.combinations(range(len(words) + 1), 2):
        if end - start > _MAX_PREDICATE_WORDS:
            continue
        subject_end = start
        while subject_end and words[subject_end - 1] in tables.AUXILIARIES:
            subject_end -= 1
        subject, object_ = " ".join(tokens[:subject_end]), " ".join(tokens[end:])
        known_flags = [_find_class(entity, classes) is not None for entity in (subject, object_)]
        if not all(known_flags) and (
            (start and words[start - 1] in tables.ARTICLES | tables.PREPOSITIONS)
            or (end < len(words) and words[end] in tables.PREPOSITIONS | tables.AUXILIARIES)
        ):
            continue
        rank = _rank_span(words, start, end, predicates, known_flags[0])
        if rank is not None:
            phrases = (subject, " ".join(words[start:end]), object_)
            candidates.append((sum(known_flags), rank, start, end, phrases))
    if not candidates:
        _reject_negation(text)
        raise InputError(f'The query {text!r} has no predicate, such as "{predicates[0]}".')
    max_known_count = max(candidate[0] for candidate in candidates)
    spans = [candidate[1:] for candidate in candidates if candidate[0] == max_known_count]
    return min(
        (not all(phrases), rank, start, phrases)
        for rank, start, end, phrases in spans
        if not any(
            other_start <= start and end <= other_end and other_end - other_start > end - start
            for _, other_start, other_end, _ in spans
        )
    )[-1]
