"""Machines made of Linux namespaces, on a network that has no route out.

Each has its own network, processes, host name, home, /tmp and /dev/shm, so `ray stop` on one sees
no other Ray. They share the rest of the file system, and /tmp/shared.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.cluster.clusters import CHECKOUT, until

USER = "ubuntu"  # root, under the name that the shipped files log in as
HOME = Path("/tmp/home")
SHARED = Path("/tmp/shared")
PROGRAMS = ("unshare", "ip", "ssh", "ssh-keygen", "sshd", "rsync")

_UNSHARE = ("unshare", "--net", "--pid", "--mount", "--uts", "--mount-proc", "--kill-child")
_OWN_MOUNTS = "mount -t tmpfs tmpfs /dev/shm && mount -t tmpfs tmpfs /run && ip link set lo up"


def run_isolated(folder, command):
    """Run a command as the first process of a machine whose /tmp is `folder`; give its status.

    When it ends, the kernel kills all that it started.
    """
    (folder / HOME.name).mkdir(exist_ok=True)
    (folder / "passwd").write_text(f"{USER}:x:0:0::{HOME}:/bin/bash\nsshd:x:99:99::/:/bin/false\n")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    script = (
        f"mount --rbind {shlex.quote(str(folder))} /tmp && {_OWN_MOUNTS} && "
        "mount --bind /tmp/passwd /etc/passwd && "
        'mount --bind /tmp/nsswitch.conf /etc/nsswitch.conf && exec "$@"'
    )
    environment = {"PATH": os.environ["PATH"], "HOME": str(HOME), "LANG": "C.UTF-8"}
    return subprocess.run(
        [*_UNSHARE, "sh", "-c", script, "-", *command], env=environment
    ).returncode


class Network:
    """A switch, with this machine on it at `address`. Make it inside `run_isolated`."""

    def __init__(self, address, key):
        assert os.getpid() == 1, "this would change the real machine's network"
        _shell(f"ip link add switch type bridge && ip address add {address}/24 dev switch")
        _shell("ip link set switch up")
        key.parent.mkdir(exist_ok=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self.public_key = Path(f"{key}.pub").read_text()


class Host:
    """A machine on the switch that runs sshd. Its logins get `environment`."""

    def __init__(self, network, name, address, environment):
        self.name, self.address = name, address
        self.tmp = Path("/tmp", name)
        self.home = self.tmp / HOME.name
        self._write_files(network.public_key, environment)
        script = f"""
            set -e
            mount --rbind {SHARED} {self.tmp / SHARED.name}; mount --rbind {self.tmp} /tmp
            {_OWN_MOUNTS}
            mount --bind /tmp/hosts /etc/hosts; hostname {name}; mkdir /run/sshd
            ssh-keygen -q -t ed25519 -N '' -f /tmp/host_key
            touch /tmp/unplugged; read plugged_in
            ip address add {address}/24 dev eth0; ip link set eth0 up
            "$(command -v sshd)" -f /tmp/sshd_config -E /tmp/sshd.log
            read power_off
        """
        self._process = subprocess.Popen([*_UNSHARE, "bash", "-c", script], stdin=subprocess.PIPE)
        self._wait_for("unplugged")
        (self._init,) = psutil.Process(self._process.pid).children()
        _shell(f"ip link add {name} type veth peer name eth0 netns {self._init.pid}")
        _shell(f"ip link set {name} master switch up")
        os.write(self._process.stdin.fileno(), b"\n")
        self._wait_for("sshd.pid")

    def programs(self):
        """The names of its processes."""
        found = self._init.children(recursive=True)
        return {process.name() for process in found if psutil.pid_exists(process.pid)}

    def lose(self):
        """Pull its cable and then its power, so that nobody is told."""
        _shell(f"ip link set {self.name} down")
        self._process.kill()  # and `unshare` takes the whole machine with it
        self._process.wait()

    def _wait_for(self, file):
        def there():
            assert self._process.poll() is None, f"{self.name} did not start"
            return (self.tmp / file).exists()

        until(there, f"{self.name} has made {file}")

    def _write_files(self, public_key, environment):
        (self.home / ".ssh").mkdir(parents=True)
        (self.tmp / SHARED.name).mkdir()
        exports = (f"export {name}={shlex.quote(value)}\n" for name, value in environment.items())
        files = {
            self.home / ".ssh/authorized_keys": public_key,
            self.home / ".bashrc": "",
            self.home / ".bash_profile": "".join(exports),
            self.tmp / "hosts": f"127.0.0.1 localhost\n{self.address} {self.name}\n",
            self.tmp / "sshd_config": (
                f"ListenAddress {self.address}\nHostKey /tmp/host_key\nPidFile /tmp/sshd.pid\n"
                "PasswordAuthentication no\nStrictModes no\n"
            ),
        }
        for path, text in files.items():
            path.write_text(text)


def provide_dependencies(venv, with_lockstep=False):
    """Make an environment that borrows this one's packages, as a host with no network must."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/python*/site-packages")
    borrowed = [path for path in sys.path if path.endswith("site-packages")]
    programs = {"pip": "pip._internal.cli.main", "ray": "ray.scripts.scripts"}
    if with_lockstep:
        borrowed.insert(0, str(CHECKOUT))
        programs["lockstep"] = "lockstep.cli.main"
        (venv / ".installed-").touch()  # so that scripts/setup has nothing to do
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    for program, module in programs.items():
        python = HOME / venv.name / "bin/python"
        path = venv / "bin" / program
        path.write_text(f"#!{python}\nfrom {module} import main\nraise SystemExit(main())\n")
        path.chmod(0o755)


def _shell(command):
    subprocess.run(command, shell=True, check=True)
