"""Nothing reaches a tracker or a hub. A local server stands for them, and counts its requests."""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


@pytest.fixture
def server():
    class Counting(BaseHTTPRequestHandler):
        def refuse(self):
            served.requests.append(self.path)
            self.send_error(403)

        do_GET = do_POST = do_PUT = do_DELETE = refuse

    with HTTPServer(("127.0.0.1", 0), Counting) as served:
        served.requests, served.address = [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield served
        served.shutdown()


def test_nothing_is_pushed_to_the_hub(server, folder, guarded):
    hub = pytest.importorskip("huggingface_hub")
    with guarded() as said:
        client = hub.HfApi(endpoint=server.address, token="made-up")
        repository = client.create_repo("someone/model").repo_id
        client.upload_folder(repo_id=repository, folder_path="out", run_as_future=True).result()
        client.delete_repo(repository)
    assert (server.requests, said) == ([], ["Held back: a push to the Hugging Face hub."])


def test_nothing_is_put_on_s3(server, folder, guarded):
    boto3 = pytest.importorskip("boto3")
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up", "region_name": "us-east-1"}
    with guarded() as said:
        boto3.client("s3", endpoint_url=server.address, **keys).upload_file("a.txt", "bucket", "a.txt")
    assert (server.requests, said) == ([], ["Held back: a change on S3."])


def test_a_tracker_that_is_told_to_go_online_stays_off(folder, guarded, tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("def init(mode=None): return mode")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.delitem(sys.modules, "wandb")
    monkeypatch.setenv("WANDB_MODE", "online")
    with guarded() as said:
        import wandb

        modes = wandb.init(mode="online"), os.environ["WANDB_MODE"]
    assert (modes, said) == (("disabled", "disabled"), ["Held back: a Weights & Biases run."])
    assert (wandb.init(mode="online"), os.environ["WANDB_MODE"]) == ("online", "online")
