"""`python -m referring_relationships.search`"""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from referring_relationships.retrieval.options import IndexOptions, SearchOptions
from visrel.results import escape_controls
from visrel.startup import run_model_command

if TYPE_CHECKING:
    from referring_relationships.retrieval.results import SearchResults
    from referring_relationships.retrieval.searcher import Searcher

type PathLike = str | os.PathLike[str]


def search(**flags: Any) -> SearchResults:
    """Ranks images by how well they show a relationship, such as "person riding a horse".

    Takes the fields of `SearchOptions`. Returns the matches of each query, best first.
    """
    options = SearchOptions.of(**flags)
    from referring_relationships.retrieval.searcher import Searcher

    searcher = Searcher(options)
    # Indexing can take hours, so an invalid query is reported first.
    for query in searcher.parse_queries(options.query):
        if query.notice:
            print(escape_controls(query.notice), file=sys.stderr)
    update = searcher.update_index()
    for error in update.errors[:3]:
        print(f"Skipped an image. {escape_controls(error)}", file=sys.stderr)
    print(update, file=sys.stderr)
    results = searcher(options.query, options.top, options.min_score, options.shortlist_size)
    if options.output:
        results.write_json(options.output)
    else:
        print(results)
    if options.contact_sheet:
        results.write_contact_sheet(options.contact_sheet)
    for path in filter(None, (options.output, options.contact_sheet)):
        print(f"Wrote {path}", file=sys.stderr)
    return results


def load_searcher(images: PathLike | Sequence[PathLike], **flags: Any) -> Searcher:
    """Indexes image files and directories, and returns a callable from queries to matches.

    `flags` are `model_checkpoint`, `precision` and `index_dir`, as in `search`.
    """
    options = IndexOptions.of(images=images, **flags)
    from referring_relationships.retrieval.searcher import Searcher

    searcher = Searcher(options)
    searcher.update_index()
    return searcher


if __name__ == "__main__":
    run_model_command(search, SearchOptions)
