"""Lets the theme's search run from a folder, with no network.

The search runs in a web worker, whose script a browser will not load from a file:// address. The
theme would fetch a work-around from the network. Ours starts the worker from the script's text.
"""

import json
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

SCRIPT = """
if (location.protocol === "file:") {
  const script = URL.createObjectURL(new Blob([%s], { type: "text/javascript" }));
  window.Worker = class extends Worker { constructor() { super(script); } };
}
"""


def on_files(files: Files, config: MkDocsConfig) -> None:
    (worker,) = (x for x in files if Path(x.src_uri).match("workers/search.*.js"))
    (name,) = config.extra["polyfills"]
    files.append(File.generated(config, name, content=SCRIPT % json.dumps(worker.content_string)))
