"""Downloads come only from a server that the test starts."""

import hashlib
import http.server
import io
import os
import pickle
import tarfile
import threading

import numpy as np
import pytest

import minitensor as flow
from minitensor.serialization import LoadError
from minitensor.vision import datasets, read_idx, transforms
from tests.support import assert_same
from tests.vision.files import write_idx_folder


@pytest.fixture
def server(monkeypatch):
    """Serves `server.files`, and notes in `server.asked` what it was asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(name := self.path[1:])
            self.send_response(200 if name in served.files else 404)
            self.end_headers()
            self.wfile.write(served.files.get(name, b""))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.asked, served.url = {}, [], f"http://127.0.0.1:{served.server_port}/"
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


@pytest.fixture(params=[datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST])
def served_mnist(request, server, tmp_path, monkeypatch):
    origin = write_idx_folder(tmp_path / "origin", {"train": 5, "t10k": 3}, size=28, suffix=".gz")
    server.files = {name: (origin / name).read_bytes() for name, _ in request.param.resources}
    monkeypatch.setattr(request.param, "mirrors", [f"{server.url}gone/", server.url])
    checksums = [(name, hashlib.md5(content).hexdigest()) for name, content in server.files.items()]
    monkeypatch.setattr(request.param, "resources", checksums)
    return request.param


def test_mnist_is_downloaded_once_from_a_mirror_that_has_it(served_mnist, server, tmp_path):
    with pytest.raises(RuntimeError, match="download=True"):
        served_mnist(tmp_path)
    training = served_mnist(tmp_path, download=True)
    assert set(os.listdir(tmp_path / served_mnist.__name__ / "raw")) == set(server.files)
    image, label = training[4]
    assert (image.mode, type(label), label, len(training.classes)) == ("L", int, 1, 10)
    assert_same(image, read_idx(tmp_path / "origin/train-images-idx3-ubyte.gz")[4])
    server.asked.clear()
    test = served_mnist(tmp_path, False, transforms.ToTensor(), str, download=True)
    assert (len(test), test[2][0].shape, test[2][1], server.asked) == (3, (1, 28, 28), "2", [])


def test_a_download_with_the_wrong_checksum_leaves_no_file(served_mnist, server, tmp_path):
    server.files["train-images-idx3-ubyte.gz"] = server.files["train-images-idx3-ubyte.gz"][:-1]
    with pytest.raises(RuntimeError, match=r"(?s)train-images.*404.*MD5 checksum"):
        served_mnist(tmp_path, download=True)
    assert os.listdir(tmp_path / served_mnist.__name__ / "raw") == []


def test_mnist_follows_its_data_and_targets_when_a_script_filters_them(tmp_path):
    (tmp_path / "MNIST").mkdir()
    write_idx_folder(tmp_path / "MNIST/raw", {"train": 5})
    digits = datasets.MNIST(tmp_path)
    last = digits[4]
    digits.data, digits.targets = digits.data[3:], digits.targets[3:]
    assert (len(digits), digits[1], digits.targets.dtype) == (2, last, flow.int64)


def python2_batch(rows, labels):
    """As CIFAR's own files are: Python 2's strings, for keys and for an array's bytes."""

    def text(data):
        return b"T" + len(data).to_bytes(4, "little") + data

    def plain(value):
        return pickle.dumps(value, 2)[2:-1]

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|") + b"NNNtb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
    array += b"(K\1" + plain(rows.shape) + dtype + b"\x89" + text(rows.tobytes()) + b"tb"
    return b"\x80\2}(" + text(b"data") + array + text(b"labels") + plain(labels) + b"u."


def test_cifar_is_downloaded_and_only_its_own_files_unpacked(server, tmp_path, monkeypatch):
    rows = np.random.default_rng(0).integers(0, 256, (6, 2, 3072), np.uint8)
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    files = {name: python2_batch(rows[place], [place, 9]) for place, name in enumerate(names)}
    files["batches.meta"] = pickle.dumps({"label_names": list("abcdefghij")})
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in {**files, "../stray": b""}.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    server.files["cifar"] = packed.getvalue()
    monkeypatch.setattr(datasets.CIFAR10, "url", f"{server.url}cifar")
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", hashlib.md5(packed.getvalue()).hexdigest())

    with pytest.raises(RuntimeError, match="download=True"):
        datasets.CIFAR10(tmp_path)
    training = datasets.CIFAR10(tmp_path, transform=transforms.PILToTensor(), download=True)
    assert sorted(os.listdir(tmp_path)) == ["cifar-10-batches-py", "cifar-10-python.tar.gz"]
    assert (training.data.shape, training.targets[:4], training.class_to_idx["c"]) == ((10, 32, 32, 3), [0, 9, 1, 9], 2)
    assert_same(training[3][0], rows[1, 1].reshape(3, 32, 32))
    assert datasets.CIFAR10(tmp_path, train=False, download=True).targets == [5, 9] and server.asked == ["cifar"]

    for content, cause in (pickle.dumps(os.getcwd), "posix.getcwd"), (python2_batch(rows[0], [1]), "1 labels"):
        (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(content)
        with pytest.raises(LoadError, match=f"test_batch': .*{cause}"):
            datasets.CIFAR10(tmp_path, train=False)


def test_fake_data_depends_on_the_index_alone():
    state, fake = flow.get_rng_state(), datasets.FakeData(30, (3, 4, 5), 3)
    pairs = list(fake)
    assert (len(pairs), pairs[0][0].size, {label for _, label in pairs}) == (30, (5, 4), {0, 1, 2})
    assert pairs[7] == datasets.FakeData(30, (3, 4, 5), 3, random_offset=5)[2] != pairs[2]
    assert_same(flow.get_rng_state(), state)


def test_cifar100_takes_the_fine_labels(tmp_path):
    rows = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
    (folder := tmp_path / "cifar-100-python").mkdir()
    (folder / "test").write_bytes(pickle.dumps({"data": rows, "fine_labels": [2, 0], "coarse_labels": [1, 1]}, 3))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": list("abc"), "coarse_label_names": list("xy")}))
    data = datasets.CIFAR100(tmp_path, train=False, transform=transforms.PILToTensor())
    assert (data.classes, data.targets) == (list("abc"), [2, 0])
    assert_same(data[1][0], rows[1].reshape(3, 32, 32))
