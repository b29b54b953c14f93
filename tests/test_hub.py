import functools
import hashlib
import http.server
import threading

import pytest

import minitensor as flow
from minitensor import hub


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/cut":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", "100")
        self.end_headers()
        return self.wfile.write(b"short")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The address of a server of `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_weights_are_fetched_once_and_checked(site, tmp_path):
    flow.save({"w": flow.tensor([1.0, 2.0])}, path := tmp_path / "net-00000000.pth")
    with pytest.raises(RuntimeError, match="SHA-256"):
        hub.load_state_dict_from_url(f"{site}/{path.name}", check_hash=True)
    path = path.rename(tmp_path / f"net-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    for _ in range(2):
        assert hub.load_state_dict_from_url(f"{site}/{path.name}?x=1", check_hash=True)["w"].tolist() == [1, 2]
        path.unlink(missing_ok=True)
    assert [kept.name for kept in (tmp_path / "home/hub/checkpoints").iterdir()] == [path.name]


@pytest.mark.parametrize(("name", "complaint"), [("cut", "after 5 of 100 bytes"), ("absent", "404")])
def test_a_failed_download_leaves_the_old_file(site, tmp_path, name, complaint):
    (path := tmp_path / "kept").write_text("old")
    with pytest.raises(OSError, match=complaint):
        hub.download_url_to_file(f"{site}/{name}", path)
    assert path.read_text() == "old"
