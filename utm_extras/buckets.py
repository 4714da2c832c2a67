"""A run folder in a bucket, such as gs://name/run.

A bucket has no locks and cannot append. Each request takes as long as several steps, and a file
may be written only once a second. So the metrics are uploaded whole, in the background.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import fsspec
from etils import epath

import utm
from utm import Record, require
from utm_extras import migration, pods

PAUSE = 2.0  # Seconds between uploads of the metrics


class Run(migration.Run):
    """Any run folder. One in a bucket is a BucketRun."""

    def __new__(cls, folder: str | os.PathLike) -> "Run":
        return super().__new__(BucketRun if "://" in str(folder) else cls)


class BucketRun(Run):
    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = epath.Path(folder)
        self.lines: list[str] = []
        fsspec.config.conf.setdefault("gcs", {})["cache_timeout"] = 0  # Other hosts write too.

    def upload(self, name: str, text: str) -> None:
        """An upload appears whole or not at all, so it needs no draft."""
        if pods.is_first():
            with utm.explained(f"{self.folder / name} cannot be written"):
                (self.folder / name).write_bytes(text.encode())

    def write(self, name: str, *records: Record) -> None:
        lines = [json.dumps(record) + "\n" for record in records]
        if name == "metrics.jsonl":
            self.lines = lines
        self.upload(name, "".join(lines))

    def is_shared(self) -> bool:
        return True

    def latest_step(self) -> int:
        with utm.explained(f"{self.folder} cannot be reached"):
            return super().latest_step()

    def log(self, record: Record) -> None:
        self.lines.append(json.dumps(record) + "\n")
        if self.uploads.done():
            self.uploads.result()  # Raises whatever stopped them.

    def keep_uploading(self, trainer: Record, finished: threading.Event) -> None:
        """In place of a lock, a trainer stops when it finds that another has claimed the folder."""
        uploaded = len(self.lines)
        last = False
        while not last:
            time.sleep(PAUSE)
            last = finished.is_set()
            ours = self.read("trainer.json") == trainer
            require(ours, f"a command on another machine has taken over {self.folder}")
            if len(self.lines) != uploaded:
                uploaded = len(self.lines)
                self.upload("metrics.jsonl", "".join(self.lines[:uploaded]))

    @contextlib.contextmanager
    def saving(self, first_step: int) -> Iterator[Callable]:
        trainer = self.read("trainer.json")
        finished = threading.Event()
        with super().saving(first_step) as save, ThreadPoolExecutor(max_workers=1) as thread:
            self.uploads = thread.submit(self.keep_uploading, trainer, finished)
            try:
                yield save
            finally:
                finished.set()
            self.uploads.result()
