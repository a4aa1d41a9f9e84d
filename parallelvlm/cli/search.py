"""Find the moments in an index that show or mention something."""

import argparse
import json
import os
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note, quiet_loading
from parallelvlm.errors import OptionError, printable
from parallelvlm.index.hits import Hit
from parallelvlm.options import MAX_HITS, HubOptions, check_integer, check_text
from parallelvlm.system.times import clock

SHOWN_CHARACTERS = 200  # of what is said


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("index", type=Path, metavar="INDEX", help="the folder that `parallelvlm index` wrote")
    add("query")
    add("--top", type=int, default=5, metavar="N", help="the number of hits (default: %(default)s)")
    add("--json", action="store_true", help="print a line of JSON for each hit: video, start, end, score and text")
    add("--html", type=Path, metavar="FILE", help="also write a page of thumbnails that link to their moments")
    add("--verify", action="store_true", help="have --model judge each hit, and order them by its probability")
    add("--frame-model", metavar="MODEL", help="where the index's SigLIP is, if it has moved")
    add("--text-model", metavar="MODEL", help="the same for its text model")
    shared.add_model_options(parser)


def _check(arguments: argparse.Namespace) -> None:
    check_text("the query", arguments.query)
    check_integer("top", arguments.top, 1, MAX_HITS)
    if arguments.html and (arguments.html.suffix.lower() not in (".html", ".htm") or os.path.isdir(arguments.html)):  # noqa: PTH112
        raise OptionError(f"--html must name a file that ends in .html; got {arguments.html}")


def _as_json(hit: Hit) -> str:
    return json.dumps({name: value for name, value in asdict(hit).items() if name != "peak" and value is not None})


def _as_lines(hit: Hit) -> list[str]:
    verdict = "" if hit.probability is None else f"yes {hit.probability:6.1%}  "
    place = f"{hit.score:.2f}  {verdict}{hit.video}  {clock(round(hit.start, 1))} to {clock(round(hit.end, 1))}"
    said = f'      "{textwrap.shorten(hit.text, SHOWN_CHARACTERS, placeholder=" ...")}"'
    return [printable(line) for line in ([place, said] if hit.text else [place])]


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    hub: dict[str, Any] = shared.given(arguments, HubOptions) | {"revision": None}  # that is the video model's
    quiet_loading()
    from parallelvlm.index.page import page
    from parallelvlm.index.video_index import VideoIndex
    from parallelvlm.system.storage import write_text

    models = {"frame_model": arguments.frame_model, "text_model": arguments.text_model}
    index = VideoIndex(arguments.index, device=arguments.device, create=False, **models, **hub)
    decoder = shared.load_decoder(arguments, shared.open_checkpoint(arguments)) if arguments.verify else None
    hits = index.search(arguments.query, arguments.top, verify=decoder)
    for hit in hits:
        print(*([_as_json(hit)] if arguments.json else _as_lines(hit)), sep="\n")
    if not hits:
        note(f"{arguments.index} has no video that is there now")
    if arguments.html:
        write_text(arguments.html, page(arguments.query, hits))
    return 0
