import gzip
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

from reproduce.damage import DataError
from reproduce.datasets import cifar10, imdb, mnist
from tests.experiments.files import idx, write_cifar10, write_imdb, write_mnist
from tests.harness import cases

bags_of_words = partial(imdb.bags_of_words, vocabulary=3)
each_set = pytest.mark.parametrize(
    ("write", "load", "name"),
    [
        (write_mnist, mnist.load, "train-images-idx3-ubyte.gz"),
        (write_cifar10, cifar10.load, "cifar-10-binary.tar.gz"),
        (write_imdb, bags_of_words, "aclImdb_v1.tar.gz"),
    ],
    ids=["mnist", "cifar10", "imdb"],
)


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_stored_bit(path):
    """Without compression the stream still decodes, so only its checksum can tell."""
    content = gzip.decompress(path.read_bytes())
    stored = bytearray(gzip.compress(content, compresslevel=0))
    stored[stored.index(content.rstrip(b"\0")[-16:])] ^= 1
    path.write_bytes(stored)


@cases(("folder", "suffix"), [(".", ".gz"), ("mnist", ".gz"), ("MNIST/raw", ""), ("raw", "")])
def test_mnist_loads_as_users_have_it(tmp_path, folder, suffix):
    images, labels = write_mnist(tmp_path / folder, suffix)
    pixels, classes = mnist.load(tmp_path)
    assert torch.equal(pixels, images.flatten(1) / 255)
    assert torch.equal(classes, labels)


@cases("removed", ["folder", "archive"])
def test_cifar10_and_imdb_load_from_a_folder_or_an_archive(tmp_path, removed):
    written = write_cifar10(tmp_path)
    write_imdb(tmp_path)
    for path in list(tmp_path.iterdir()):
        if path.is_dir() == (removed == "folder"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert all(map(torch.equal, cifar10.load(tmp_path), written))
    texts, positive = imdb.reviews(tmp_path)
    assert ([text[:9] for text in texts], positive) == (["Bad, very", "Good café"], [False, True])


def test_a_bag_holds_each_frequent_word_once(tmp_path):
    write_imdb(tmp_path)
    bags, labels = bags_of_words(tmp_path)  # bad, good, very
    assert (bags.tolist(), labels.tolist()) == ([[1, 3], [2, 0]], [0, 1])


@each_set
def test_missing_data_is_downloaded_once(tmp_path, publisher, write, load, name):
    write(publisher.folder)
    publisher.publish()
    assert all(map(torch.equal, load(tmp_path / "new"), load(publisher.folder)))
    (publisher.folder / name).unlink()
    assert len(load(tmp_path / "new")[0]) > 0


@each_set
@cases("fault", ["offline", "gone", "wrong sum"])
def test_failed_download_names_the_file_and_leaves_nothing(
    tmp_path, publisher, write, load, name, fault
):
    write(publisher.folder)
    publisher.publish()
    path = publisher.folder / name
    {"offline": publisher.stop, "gone": path.unlink, "wrong sum": lambda: cut_short(path)}[fault]()
    with pytest.raises(DataError, match=f"(?s)^{name} is not in .*Download http://\\S+/{name}"):
        load(tmp_path)
    assert not any(tmp_path.iterdir())


@each_set
@cases("damage", [cut_short, flip_a_stored_bit])
def test_damaged_download_is_named_with_its_source(tmp_path, write, load, name, damage):
    write(tmp_path)
    for folder in filter(lambda path: path.is_dir(), list(tmp_path.iterdir())):
        shutil.rmtree(folder)
    damage(tmp_path / name)
    with pytest.raises(DataError, match=f"{name} is damaged.*Delete it, and download http"):
        load(tmp_path)


@cases("kept", [0, 10, 5000])
def test_truncated_unpacked_mnist_is_named(tmp_path, kept):
    write_mnist(tmp_path, suffix="")
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=f"{path.name} is damaged.*Delete it, and download http"):
        mnist.load(tmp_path)


@cases(
    ("name", "content", "fault"),
    [
        ("train-images-idx3-ubyte", torch.zeros(300, 32, 32), r"\(32, 32\), not \(28, 28\)"),
        ("train-images-idx3-ubyte", torch.zeros(300, 784), "header does not match"),
        ("train-labels-idx1-ubyte", torch.full([300], 10), "values above 9"),
        ("train-labels-idx1-ubyte", torch.zeros(299), "299 labels"),
    ],
)
def test_mnist_of_another_shape_is_named(tmp_path, name, content, fault):
    write_mnist(tmp_path, suffix="")
    (tmp_path / name).write_bytes(idx(content))
    with pytest.raises(DataError, match=f"{name} .*{fault}.* Delete .*download http"):
        mnist.load(tmp_path)


@cases("kept", [None, 0, 100, cifar10.RECORD])
def test_missing_or_short_batch_is_named(tmp_path, kept):
    write_cifar10(tmp_path)
    path = tmp_path / cifar10.BATCHES[2]
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(
        DataError, match=r"data_batch_3\.bin is missing or cut short.*Delete it, and download http"
    ):
        cifar10.load(tmp_path)


def test_half_unpacked_imdb_is_refused(tmp_path):
    write_imdb(tmp_path)
    shutil.rmtree(tmp_path / "aclImdb" / "train" / "pos")
    with pytest.raises(DataError, match="aclImdb is damaged"):
        imdb.reviews(tmp_path)


def test_whitening_removes_the_correlation_of_neighbours():
    def correlation(images):
        pairs = torch.stack([images[..., :-1].flatten(), images[..., 1:].flatten()])
        return pairs.corrcoef()[0, 1].item()

    torch.manual_seed(0)
    smooth = torch.randn(2000, 3, 4, 4).cumsum(-1).cumsum(-2)
    white = cifar10.whiten(smooth, floor=1e-3)
    assert correlation(smooth) > 0.7
    assert abs(correlation(white)) < 0.05
    assert white.std().item() == pytest.approx(1)


def test_pooch_is_imported_only_for_a_download(tmp_path):
    write_mnist(tmp_path)
    code = (
        "import pathlib, sys, reproduce.__main__, reproduce.datasets.mnist as mnist;"
        f"mnist.load(pathlib.Path({str(tmp_path)!r})); print('pooch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
