import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from reproduce.datasets import cifar10, imdb, mnist
from reproduce.datasets.files import Download
from reproduce.training import Training

FILES = [(mnist, "IMAGES"), (mnist, "LABELS"), (cifar10, "ARCHIVE"), (imdb, "ARCHIVE")]


def pytest_itemcollected(item):
    item.add_marker("slow")


class Publisher:
    """Serves `folder` on loopback, in place of the data sets' real addresses."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        handler = partial(SimpleHTTPRequestHandler, directory=folder)
        self.server = HTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        self.publish()

    def publish(self):
        """Makes the sums those of the files that are in the folder now."""
        for module, attribute in FILES:
            path = self.folder / getattr(module, attribute).name
            md5 = hashlib.md5(path.read_bytes() if path.exists() else b"").hexdigest()
            url = f"http://127.0.0.1:{self.server.server_port}/{path.name}"
            self.monkeypatch.setattr(module, attribute, Download(url, md5))

    def stop(self):
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture(autouse=True)
def publisher(tmp_path_factory, monkeypatch):
    """In every test, so that none can reach the real ones."""
    publisher = Publisher(tmp_path_factory.mktemp("published"), monkeypatch)
    yield publisher
    publisher.stop()


@pytest.fixture
def trained(monkeypatch):
    """Has an entry for each epoch that is trained."""
    entries, epoch = [], Training.epoch
    monkeypatch.setattr(Training, "epoch", lambda *given: entries.append(epoch(*given)))
    return entries
