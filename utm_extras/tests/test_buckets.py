"""A run in a bucket. A local folder stands in for it, through the bucket's own code."""

import time
from pathlib import Path

import pytest

import utm
from utm_extras import buckets


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "PAUSE", 0.05)
    run = buckets.BucketRun(tmp_path)
    run.sign()
    run.write("metrics.jsonl", {"step": 1}, {"step": 9})
    return run


def test_a_bucket_path_is_kept_as_it_is():
    run = utm.Run("gs://bucket/run")
    assert isinstance(run, buckets.BucketRun)
    assert str(run.folder / "config.json") == "gs://bucket/run/config.json"
    assert utm.Run("run").folder == Path("run").resolve()


def test_logging_never_uploads_and_the_background_loses_no_line(bucket, monkeypatch):
    threads = []
    upload = bucket.upload

    def watched(name, text):
        threads.append(buckets.threading.current_thread().name)
        upload(name, text)

    with bucket.saving(first_step=1):
        monkeypatch.setattr(bucket, "upload", watched)
        for step in range(2, 500):
            bucket.log({"step": step})
    assert [record["step"] for record in bucket.history()] == list(range(1, 500))
    assert 0 < len(threads) < 50
    assert "MainThread" not in threads


def test_a_trainer_stops_once_another_has_claimed_the_folder(bucket):
    with pytest.raises(ValueError, match="has taken over"), bucket.saving(first_step=1):
        other = buckets.BucketRun(bucket.folder)
        utm.Run(bucket.folder).sign()
        for _ in range(1000):
            bucket.log({"step": 2})
            time.sleep(0.05)
    assert other.history() == [{"step": 1}]
