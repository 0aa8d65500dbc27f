"""Running programs on the hosts that `.ci/services` makes of network namespaces."""

import faulthandler
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import mvca_dask as md

SCHEDULER = "tls://10.213.0.3:8786"
LINK = "mvca0"
#: A driver that has not finished after so many seconds is taken to hang.
PATIENCE = 150
# Run in a host's new UTS and mount namespaces: name the host, mount its disk, run the rest.
BOOT = 'hostname "$1" && mount --bind "$2" "$3" && shift 3 && exec "$@"'
# Calls the function that is pickled in a file, and leaves its answer there.
CALL = """import pathlib, pickle, sys
file = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads(file.read_bytes())
file.write_bytes(pickle.dumps(function(*arguments)))"""


@dataclass(frozen=True)
class Hosts:
    """Hosts that each see a disk of their own at `local`. They share the rest of `folder`."""

    prefix: str
    endpoint: str
    folder: Path

    @property
    def local(self):
        return self.folder / "local"

    def disk(self, host):
        """Return where a host's disk can be reached from outside."""
        disk = self.folder / "disks" / host
        (disk / "tmp").mkdir(parents=True, exist_ok=True)
        return disk

    def variables(self):
        kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        tls = "DASK_DISTRIBUTED__COMM__TLS_"
        return kept | {
            "TMPDIR": str(self.local / "tmp"),
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "mvca-test-key",
            "AWS_SECRET_ACCESS_KEY": "mvca-test-secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "DASK_MVCA__PROGRESS": "False",
            # Both are 30 s by default, which only makes the tests longer.
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s",
            "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
            f"{tls}_CA_FILE": str(self.folder / "cert.pem"),
            **{
                f"{tls}_{role}__{part.upper()}": str(self.folder / f"{part}.pem")
                for role in ("CLIENT", "SCHEDULER", "WORKER")
                for part in ("cert", "key")
            },
        }

    @contextmanager
    def python(self, host, *arguments):
        """Start Python on a host. Leaving the block kills it, and whatever it started."""
        self.local.mkdir(exist_ok=True)
        enter = ["ip", "netns", "exec", f"{self.prefix}-{host}", "unshare", "--uts", "--mount"]
        boot = ["sh", "-c", BOOT, "sh", host, self.disk(host), self.local]
        command = [*enter, *boot, sys.executable, *arguments]
        with subprocess.Popen(command, env=self.variables(), cwd=self.folder) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    children = psutil.Process(process.pid).children(recursive=True)
                    for started in (process, *children):
                        with suppress(psutil.NoSuchProcess):
                            started.kill()

    def scheduler(self):
        return self.python("scheduler", "-m", "dask", "scheduler", f"--interface={LINK}")

    def worker(self, host, memory="4GB"):
        flags = f"--name={host}", f"--interface={LINK}", f"--memory-limit={memory}", "--nthreads=1"
        return self.python(host, "-m", "dask", "worker", SCHEDULER, *flags)

    def set_link(self, host, state):
        """Plug a host's cable in or pull it out, at the switch."""
        command = ["ip", "-n", f"{self.prefix}-switch", "link", "set", f"to-{host}", state]
        subprocess.run(command, check=True)

    def drive(self, function, *arguments):
        """Return `function(client, *arguments)`, called on the driver's host."""
        file = self.folder / "call.pickle"
        file.write_bytes(pickle.dumps((_connected, (function, *arguments))))
        with self.python("driver", "-c", CALL, file) as driver:
            assert driver.wait(PATIENCE) == 0
        return pickle.loads(file.read_bytes())


def _connected(function, *arguments):
    faulthandler.dump_traceback_later(PATIENCE * 0.8)  # So that a hang shows where it is.
    with md.start_cluster({"kind": "scheduler", "address": SCHEDULER, "min_workers": 2}) as client:
        return function(client, *arguments)
