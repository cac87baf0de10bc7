"""Evict and deploy models, which the HTTP API cannot do. Runs in the server's environment.

The one argument is JSON: {"evict": [model key, ...], "deploy": {model key: time-out or null}}.
"""

import json
import sys

from ndif.cli.lib.deploy import deploy
from ndif.cli.lib.evict import evict


def main(order):
    if order["evict"]:
        evict(model_keys=order["evict"])
    specs = [
        {"checkpoint": key, "model_key": key, "pinned": True, "execution_timeout_seconds": timeout}
        for key, timeout in order["deploy"].items()
    ]
    if not specs:
        return
    failed = [entry for entry in deploy(specs)["deployments"] if entry["status"] != "READY"]
    if failed:
        # Ray would otherwise keep restarting a worker that cannot load.
        evict(model_keys=[entry["model_key"] for entry in failed])
        sys.exit("\n".join(f"{entry['model_key']}: {entry['error']}" for entry in failed))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
