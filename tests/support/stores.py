"""Servers of object stores, and a job on one that is killed and that loses its store.

S3 is a real server, SeaweedFS, and Google's store is gcp-storage-emulator. Run as a program with
`s3` or `gs`, this is that job's story, with a scripted model. Without `kills`, only the model goes
down, once. It runs only in a network namespace that has nothing but loopback, so that neither the
servers nor their clients reach out.
"""

import asyncio
import contextlib
import gzip
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from pyarrow import fs

from lockstep.cli.main import main
from lockstep.protos.errors import UnavailableError
from tests.support.batches import seed_teller
from tests.support.doors import serving, wait_until

ISOLATED = (
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
)
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "also-made-up",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_FLAGS = [
    *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port=8333", "-master.telemetry=false"),
    *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=100"),
]


def why_not(scheme):
    """What this machine lacks for the server, or None."""
    if scheme == "s3" and not shutil.which("weed"):
        return "SeaweedFS's `weed` is not on the PATH"
    if scheme == "gs" and not importlib.util.find_spec("gcp_storage_emulator"):
        return "gcp-storage-emulator is not installed"
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        return "this machine does not allow network namespaces"
    return None


class StoreServer:
    """Has one bucket, `data`."""

    def __init__(self, folder, scheme):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under ISOLATED"
        os.environ.update(ENVIRONMENT)
        self._folder = folder
        self.scheme = scheme
        folder.mkdir()
        if scheme == "s3":
            keys = {"accessKey": "made-up", "secretKey": "also-made-up"}
            rights = ["Admin", "Read", "Write", "List"]
            user = {"name": "test", "credentials": [keys], "actions": rights}
            (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
            self._command = ["weed", "server", f"-dir={folder}", "-s3.config=s3.json", *_FLAGS]
            self.files, _ = fs.FileSystem.from_uri("s3://data?allow_bucket_creation=true")
        else:
            self._command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--quiet"]
            self._command += ["--host=127.0.0.1", "--port=8333", "--default-bucket=data"]
            self.files, _ = fs.FileSystem.from_uri(self.uri("") + "&retry_limit_seconds=3")

    def uri(self, path):
        if self.scheme == "s3":
            return f"s3://data/{path}"
        return f"gs://anonymous@data/{path}?scheme=http&endpoint_override=127.0.0.1:8333"

    def start(self):
        command = self._command
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        wait_until(self._is_up)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def write(self, path, content):
        with self.files.open_output_stream(f"data/{path}", compression=None) as stream:
            stream.write(content)

    def names(self, folder):
        selector = fs.FileSelector(f"data/{folder}", allow_not_found=True)
        return [info.base_name for info in self.files.get_file_info(selector)]

    def table(self, path):
        return pq.read_table(f"data/{path}", filesystem=self.files)

    def _is_up(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-3000:]
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", 8333)).close()
            if self.scheme == "s3":
                self.files.create_dir("data")
            self.write("_up", b"up")
            return True
        return False


def write_input(server, rows, files):
    server.write("in/_SUCCESS", b"")
    for file in range(files):
        lines = (
            f"{n:07},Row {n}\r\n" for n in range(rows * file // files, rows * (file + 1) // files)
        )
        server.write(f"in/{file}.csv.gz", gzip.compress(f"zip,text\r\n{''.join(lines)}".encode()))


def disturbed_job(server, folder, flags, shards, allow=lambda share: None):
    """Kill the job three times, and the server once. Give the log of the run that ends it.

    `allow` is told what share of the rows the model may answer, if the model can be held back.
    """

    def start(number):
        (empty := folder / f"machine-{number}").mkdir()
        command = [sys.executable, "-m", "lockstep", "batch", "-o", server.uri("killed/"), *flags]
        with (log := folder / f"log-{number}").open("w") as file:
            environment = {**os.environ, "TMPDIR": str(empty)}
            job = subprocess.Popen(command, cwd=empty, env=environment, stdout=file, stderr=file)
        return job, log

    def wait_for(condition):
        wait_until(lambda: job.poll() is not None or condition())
        assert job.poll() is None, log.read_text()

    def written():
        return sum(name.startswith("part-") for name in server.names("killed"))

    for number in range(3):
        allow((number + 1) / 5)
        job, log = start(number)
        try:
            if number == 1:
                wait_for(lambda: written() >= shards * 3 // 10)
                server.stop()
                allow(2.5 / 5)
                wait_for(lambda log=log: "Waiting up to" in log.read_text())
                server.start()
            goal = shards * [1, 5, 6][number] // 10
            wait_for(lambda goal=goal: written() >= goal)
        finally:
            job.kill()
            job.wait()
        print(f"killed with {written()} of {shards} shards written", flush=True)
    allow(1)
    job, log = start(3)
    assert job.wait() == 0, log.read_text()
    return log.read_text()


def _story(folder, server, has_kills, rows=200):
    served, allowed = seed_teller(), [rows]
    start, uri = served.layer.start, server.uri

    async def start_when_allowed(request):
        while int(request.prompt.split()[1]) >= allowed[0]:
            if not has_kills:
                raise UnavailableError("down")
            await asyncio.sleep(0.02)
        return await start(request)

    def allow(share):
        allowed[0] = rows * share + 3  # which leaves a shard half done

    served.layer.start = start_when_allowed
    write_input(server, rows, 7)
    with serving(served.layer) as site:
        flags = ["--prompt-template", "{text} at {zip}", "--seed", "1", "--grpc", site.address]
        whole = ["-i", uri("in/*.gz"), "-o", uri("whole.parquet"), *flags]
        assert main(["batch", *whole]) == 0
        flags += ["-i", uri("in/"), "--shard-rows", str(rows // 10)]
        if has_kills:
            print(disturbed_job(server, folder, flags, 10, allow))
        else:
            one_by_one = ["--max-in-flight", "1", "--outage-timeout-s", "0.01"]
            for share, status in ((0.6, 1), (1, 0)):
                allow(share)
                assert main(["batch", "-o", uri("killed/"), *flags, *one_by_one]) == status
        assert server.table("killed").equals(server.table("whole.parquet"))
        assert server.table("killed")["zip"].to_pylist() == [f"{n:07}" for n in range(rows)]
        assert main(["verify", "-o", uri("killed/"), *flags]) == 0
        assert main(["verify", *whole]) == 0
        assert main(["batch", "-o", uri("in/"), *flags]) == 2
        if server.scheme == "s3":
            assert main(["batch", "-o", "s3://made-up:wrong@data/other/", *flags]) == 1
        assert main(["batch", "-o", uri("other/"), *flags, "-i", uri("absent")]) == 2


@contextlib.contextmanager
def store_server(folder, scheme):
    server = StoreServer(folder / "server", scheme)
    try:
        server.start()
        yield server
    finally:
        server.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path, store_server(Path(path), sys.argv[1]) as store:
        _story(Path(path), store, "kills" in sys.argv)
