"""Lets the theme's search run from a folder, with no network.

The search runs in a web worker, whose script a browser will not load from a file:// address. The
theme would fetch a work-around from the network. Ours starts the worker from the script's text.
"""

import json
from importlib import resources

SCRIPT = """
if (location.protocol === "file:") {
  const script = URL.createObjectURL(new Blob([%s], { type: "text/javascript" }));
  window.Worker = class extends Worker { constructor() { super(script); } };
}
"""


def script() -> str:
    workers = resources.files("zensical_ui") / "templates/assets/javascripts/workers"
    (worker,) = (x for x in workers.iterdir() if x.name.startswith("search."))
    return SCRIPT % json.dumps(worker.read_text(encoding="utf-8"))
