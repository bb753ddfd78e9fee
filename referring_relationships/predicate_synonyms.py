"""The English word tables of `query_parsing`. Verbs are in their base form unless noted."""


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _parse_table(text: str) -> dict[str, list[str]]:
    """Parses semicolon-separated `key, key: value, value` entries."""
    table: dict[str, list[str]] = {}
    for entry in " ".join(text.split()).split("; "):
        keys, values = entry.split(": ")
        for key in keys.split(", "):
            table.setdefault(key, []).extend(value for value in values.split(", ") if value != key)
    return table


ARTICLES = _parse_words("a an the")
AUXILIARIES = _parse_words("is are was were being that who which")
NEGATIONS = _parse_words("not no never neither nor cannot without nobody nothing")
PREPOSITIONS = _parse_words(
    """aboard about above across against along alongside among around at atop behind below beneath
    beside between beyond by from in inside into near nearby of off on onto outside over past than
    through to toward towards under underneath upon with within"""
)
PREPOSITION_PREFIXES = _parse_words("adjacent ahead away close down far left next out right up")
"""Words that can start a multi-word preposition, as in "next to"."""
POSITION_NOUNS = _parse_words("back front middle side top")
"""Words that can occur inside a multi-word preposition, as in "on top of"."""
ADJECTIVES = _parse_words(
    """big black blue brown empty gray green grey large little long new old pink purple red short
    small tall white wooden yellow young"""
)
"""The word after one of these is part of the entity, as in "a white flying bird"."""
NOUNS = _parse_words(
    """awning bed board building ceiling clothing cook cover drawing drink earring face fly
    frosting herd icing lighting load painting park pet place railing ring row saw seat shed skate
    sled stand stop string swing thing topping watch wave wing"""
)
"""Nouns that are also verbs, or that end like an inflected verb."""
INTRANSITIVE_VERBS = _parse_words(
    "hang jump kneel lean lie locate park pass perch place rest run seat sit sleep stand stop walk"
)
"""After these, "by" is a location and not the passive voice: "car parked by a tree"."""
DIRECTIONAL_VERBS = _parse_words("aim gaze glance look point reach shout smile stare wave")
"""After these, a preposition is a direction and not the subject's location: "looking under"."""

IRREGULAR_PAST_TENSES = _parse_table(
    """ate: eat; drank: drink; drove: drive; fell: fall; flew: fly; lay: lie; ran: run; rode: ride;
    saw: see; threw: throw; took: take; wore: wear; wrote: write"""
)
IRREGULAR_PARTICIPLES = _parse_table(
    """bitten: bite; caught: catch; cut: cut; driven: drive; drunk: drink; eaten: eat; fed: feed;
    flown: fly; had: have; held: hold; hidden: hide; hit: hit; hung: hang; knelt: kneel;
    laid, lain: lie; leant: lean; led: lead; read: read; ridden: ride; sat: sit; seen: see;
    slept: sleep; stood: stand; struck: strike; stuck: stick; swung: swing; taken: take;
    thrown: throw; worn: wear; written: write"""
)
IRREGULAR_FORMS = (
    IRREGULAR_PAST_TENSES
    | IRREGULAR_PARTICIPLES
    | _parse_table("flies: fly; has: have; laying, lays, lying: lie; tying: tie")
)

OPTIONAL_PREPOSITIONS = _parse_table(
    "hold: onto, on to; look: at; pull: on; push: on; ride: on; talk: to, with"
)
"""Prepositions that do not change the meaning of a verb."""

SYNONYMS = _parse_table(
    """under, underneath, beneath, below: under, beneath, below;
    above, over: above, over; atop, on top of: on top of, on, above;
    upon, onto, aboard, on back of: on; in, inside, inside of, within, into: inside, in;
    in middle of, among: in; outside, outside of, out of: outside of, outside;
    next to, beside, alongside, adjacent to, by, on side of, by side of: next to, beside, near;
    near, near to, nearby, close to, close by: near, next to; in back of: behind;
    ahead of: in front of; up against: against; toward, towards: to; dress in: wear;
    have, own: have, with; fill with: contain; grab, grasp, grip, clutch: hold;
    haul, transport: carry; tow, drag, tug: pull; shove: push; chase, pursue: follow;
    see, observe, view, watch, stare at, gaze at, glance at: look, watch; look, look at: watch;
    steer: drive; pilot: fly; bite, chew, devour, munch: eat; strike, punch: hit;
    toss, hurl: throw; slice, chop: cut; bake, fry: cook; rinse, scrub, clean: wash;
    fix, mend: repair; embrace, cuddle: hug; stroke, pat: pet, touch; leap: jump; paddle: row;
    play: play with, use; strum: play, use;
    operate, utilize: use; speak to, speak with, chat with: talk; speak on: talk on;
    seat on: sit on; seat at: sit at; connect to, fasten to, tie to, stick to, fix to: attach to;
    hang from: hang on; lean against: lean on; walk by: walk past"""
)
"""Replacements for an unknown predicate, in order of preference."""

ANTONYMS = _parse_table(
    """open: close, shut; push: pull, drag, tow; throw: catch; lead: follow, chase;
    drop, release: hold, carry, catch; starve: eat, feed; break: repair, fix; buy: sell;
    give: take, receive; enter, board: exit, leave; sit: stand; read: write; remove: wear, attach"""
)
"""Pairs, in either order, whose embeddings can be as similar as those of synonyms."""
