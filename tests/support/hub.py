"""A Hugging Face repository, `org/repo`, on the loopback server."""

import hashlib
import json
import sys

from tests.support.apps import call


class Hub:
    def __init__(self, server, home):
        self.server = server
        self.env = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": home,
            "HF_HUB_DISABLE_XET": 1,
            "HF_HUB_OFFLINE": 0,
        }

    def commit(self, files, branch="main", card=None):
        """Publish files as the hub does: models by SHA-256, and the rest by git blob hash."""
        commit = hashlib.sha1(repr((files, card)).encode()).hexdigest()
        listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
        info = {"id": "org/repo", "sha": commit, **({"cardData": card} if card else {})}
        for revision in (branch, commit):
            self.server.files[f"/api/models/org/repo/tree/{revision}"] = json.dumps(
                listing
            ).encode()
            self.server.files[f"/api/models/org/repo/revision/{revision}"] = json.dumps(
                info
            ).encode()
            for name, body in files.items():
                blob = hashlib.sha1(b"blob %d\0%s" % (len(body), body))
                etag = (hashlib.sha256(body) if ".onnx" in name else blob).hexdigest()
                path = f"/org/repo/resolve/{revision}/{name}"
                self.server.files[path] = body
                self.server.headers[path] = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        return commit

    def run(self, *arguments, env=None, **more):
        """Run `hatch-weights` in a new process, since huggingface_hub reads its settings once."""
        command = sys.executable, "-m", "hatch_weights", *arguments
        return call(*command, env={**self.env, **(env or {})}, **more).output
