"""A real sshd on loopback, with keys, known hosts and configs of its own. Nothing in ~/.ssh is read or written."""

import getpass
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from types import SimpleNamespace

from tests import needs


def client_options(folder, port, name="client", **changes):
    """`ssh_options` under which the host "Board" is the server."""
    settings = {
        "HostName": "127.0.0.1",
        "Port": port,
        "IdentityFile": f'"{folder / "user"}"',
        "IdentitiesOnly": "yes",
        "IdentityAgent": "none",
        "HostKeyAlias": "board",
        "UserKnownHostsFile": f'"{folder / "known_hosts"}"',
        "GlobalKnownHostsFile": "none",
    }
    lines = "".join(f"  {key} {value}\n" for key, value in (settings | changes).items())
    (folder / name).write_text(f"Host Board\n{lines}")
    return ["-F", str(folder / name)]


@contextmanager
def running(folder):
    sshd, keygen, _ = (needs.program(name) for name in ("sshd", "ssh-keygen", "ssh"))
    for name in ("host", "user", "stranger"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known_hosts").write_text("board " + (folder / "host.pub").read_text())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": f'"{folder / "host"}"',
        "AuthorizedKeysFile": f'"{folder / "user.pub"}"',
        "PidFile": "none",
        "StrictModes": "no",  # the temporary folder's parent is writable by all
        "PermitUserRC": "no",
        "PasswordAuthentication": "no",
        "KbdInteractiveAuthentication": "no",
        "SetEnv": f'"HOME={folder}"',
        # Boards print a greeting from their login scripts.
        "ForceCommand": 'printf "Welcome"; eval "$SSH_ORIGINAL_COMMAND"',
    }
    (folder / "server").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    if os.getuid() == 0:  # sshd's empty jail, which its service would have made
        os.makedirs("/run/sshd", exist_ok=True)
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen([sshd, "-D", "-e", "-f", folder / "server"], stderr=log)
    try:
        while "Server listening" not in (folder / "log").read_text():
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.02)
        target = f"ssh://{getpass.getuser()}@Board"
        yield SimpleNamespace(folder=folder, port=port, target=target, options=client_options(folder, port))
    finally:
        server.terminate()
        server.wait()
