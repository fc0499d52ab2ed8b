"""Run a Dockerfile's steps without Docker, with a folder standing for the root of the image.

As in Docker, a step is reused if its text, the layers below it and the content of the files that it
copies or mounts are unchanged. Times and inodes do not count.
"""

import hashlib
import json
import os
import re
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.apps import BASE_SCRIPTS, SCRIPTS, call


@dataclass(frozen=True, eq=False)
class Layer:
    step: str
    folder: Path  # The files that the step added or changed.

    @property
    def size(self):
        return sum(path.lstat().st_size for path in files_below(self.folder).values())


@dataclass(frozen=True)
class Image:
    layers: tuple = ()
    env: dict = field(default_factory=dict)
    command: tuple = ()


def files_below(folder):
    paths = (Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files)
    return {p.relative_to(folder): p for p in paths if p.is_symlink() or not p.is_dir()}


def digest(path):
    files = files_below(path) if path.is_dir() else {path.name: path}
    return sorted(
        (str(name), file.stat().st_mode, hashlib.sha256(file.read_bytes()).hexdigest())
        for name, file in files.items()
    )


class Builder:
    def __init__(self, folder):
        self.root = folder / "root"
        self._folder = folder
        self._cache = {}

    def build(self, dockerfile, context):
        stages, name = {"scratch": Image()}, None
        for step in filter(None, re.sub(r"\\\n\s*", "", dockerfile).splitlines()):
            # The folders that the Dockerfiles use, and no others, move below the root.
            step = re.sub(r"(?<=[ =])/(?=(opt|var|mnt)\b)", f"{self.root}/", step)
            assert not re.search(rf"[ =](?!{re.escape(str(self.root))})/", step), step
            kind, *words = step.split()
            if kind == "FROM":
                name = words[2] if words[1:] else None
                stages[name] = stages.get(words[0]) or self._python_image(words[0])
            else:
                stages[name] = self._step(stages[name], kind, words, {**stages, "": context})
        return stages[name]

    def run(self, image):
        """Start a container. Returns its output, and the bytes that it wrote."""
        self._unpack(image, self.root, shutil.copy2)
        before = self._state()
        output = call(*image.command, cwd=self.root, env=image.env).output
        return output, sum(p.lstat().st_size for p in self._changed_since(before).values())

    def _python_image(self, name):
        assert name.startswith("python:")
        prefix = self.root / "usr/local"
        path = f"{prefix}/bin:{BASE_SCRIPTS}:/usr/bin:/bin"
        image = Image(env={"PATH": path, "HOME": self.root / "root"})
        command = SCRIPTS / "uv", "venv", "--seed", "--python", sys.executable, prefix
        return self._layer(image, name, [], lambda: call(*command))

    def _step(self, image, kind, words, sources):
        step = " ".join([kind, *words])
        if kind == "ENV":
            pairs = (word.replace("$PATH", image.env["PATH"]).split("=") for word in words)
            return replace(image, env={**image.env, **dict(pairs)})
        if kind == "CMD":
            return replace(image, command=json.loads(" ".join(words)))
        if kind == "USER":
            return image
        flags = [word for word in words if word.startswith(("--mount=", "--from="))]
        options = dict(re.findall(r"(from|source|target)=([^,\s]+)", " ".join(flags)))
        words, origin = words[len(flags) :], sources[options.get("from", "")]
        if isinstance(origin, Image):
            origin = self._unpack(origin, self._folder / "stage", os.link)

        def matches(pattern):
            found = sorted(origin.glob(pattern.removeprefix(f"{self.root}/")))
            assert found, step
            return found

        if kind == "COPY":
            inputs = [path for pattern in words[:-1] for path in matches(pattern)]
            return self._layer(image, step, inputs, lambda: self._copy(inputs, Path(words[-1])))
        assert kind == "RUN"
        inputs = matches(options["source"]) if flags else []

        def run():
            for path in inputs:
                self._copy([path], Path(options["target"]))
            call("sh", "-ec", " ".join(words), cwd=self.root, env=image.env)
            if inputs:
                shutil.rmtree(options["target"])

        return self._layer(image, step, inputs, run)

    def _layer(self, image, step, inputs, action):
        key = (image.layers, repr(image.env), step, repr(list(map(digest, inputs))))
        if key not in self._cache:
            self._unpack(image, self.root, os.link)
            before = self._state()
            action()
            layer = self._cache[key] = Layer(step, self._folder / f"layer-{len(self._cache)}")
            self._place(self._changed_since(before), layer.folder, os.link)
        return replace(image, layers=(*image.layers, self._cache[key]))

    def _copy(self, paths, target):
        for path in paths:
            files = files_below(path) if path.is_dir() else {path.name: path}
            self._place(files, target, shutil.copy)

    def _unpack(self, image, folder, copy):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        files = {n: p for layer in image.layers for n, p in files_below(layer.folder).items()}
        self._place(files, folder, copy)
        return folder

    def _place(self, files, folder, copy):
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                (folder / name).symlink_to(path.readlink())
            else:
                copy(path, folder / name)

    def _state(self):
        statuses = ((name, path.lstat()) for name, path in files_below(self.root).items())
        return {name: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_mode) for name, s in statuses}

    def _changed_since(self, before):
        return {n: self.root / n for n, state in self._state().items() if before.get(n) != state}
