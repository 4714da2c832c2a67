"""A run in a bucket. A local folder stands in for it, through the bucket's own code."""

import threading
import time
from pathlib import Path

import pytest

import utm
from test_utm import RUN, command, outcome
from utm_extras.runs import buckets


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "PAUSE", 0.05)
    run = buckets.BucketRun(tmp_path)
    run.lock()
    run.write("metrics.jsonl", {"step": 1})
    return run


def test_a_bucket_path_is_kept_as_it_is():
    config = utm.Config(run_dir="gs://bucket/run")
    run = utm.recipe(config).Run(config.run_dir)
    assert isinstance(run, buckets.BucketRun)
    assert str(run.folder / "config.json") == "gs://bucket/run/config.json"
    assert str(utm.Run(config.run_dir).folder) == config.run_dir


def test_a_run_uploads_in_the_background_and_is_as_one_on_a_disk(trained, bucket, monkeypatch):
    Path("run/checkpoints").mkdir(parents=True)
    writers = {}
    store = buckets.BucketRun.store

    def watched(run, name, content):
        writers[name] = threading.current_thread() is threading.main_thread()
        store(run, name, content)

    monkeypatch.setattr(buckets, "open_run", buckets.BucketRun)
    monkeypatch.setattr(buckets.BucketRun, "store", watched)
    command(f"{RUN} --run_dir run --breakdown")
    assert not writers["metrics.jsonl"]
    assert not writers["checkpoints/40.npz"]
    assert outcome("run")[1] == outcome(trained)[1]
    assert [line["loss"] for line in outcome("run")[0]] == [x["loss"] for x in outcome(trained)[0]]
    assert utm.Run("run").record()["code"] == utm.Run(trained).record()["code"]
    assert type(utm.Run("run").load().config) is utm.Config  # So utm.py alone can open it.


def test_a_trainer_stops_once_another_has_claimed_the_folder(bucket):
    with pytest.raises(ValueError, match="has taken over"), bucket.stop_requests():
        other = buckets.BucketRun(bucket.folder)
        other.lock()
        for _ in range(1000):
            time.sleep(0.05)
            bucket.log({"step": 2})
    assert other.history() == [{"step": 1}]
