"""Far ends for device tests: a real sshd, a line that breaks, and stand-ins for Android's tools.

Run as a program, this file is the stand-in qnn-net-run, with Qualcomm's emulator for its NPU.
"""

import argparse
import getpass
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from npu_assets.bundle.manifest import read_manifest, write_manifest

AWKWARD = """a b 'c' "d" $(touch PWNED) `touch PWNED`; <script>é"""
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def far_python(folder, startup="", *, arm=False):
    """A Python that first runs `startup`, and finds packages in `folder` before its own."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(f"import os, sys, time\n{startup}\n")
    variables = f"PYTHONPATH={shlex.quote(str(folder))}"
    variables += " _PYTHON_HOST_PLATFORM=linux-aarch64" if arm else ""
    return program(folder / "python", f'{variables} exec {shlex.quote(sys.executable)} "$@"')


@contextmanager
def altered(bundle, copy):
    """Yield a copy of `bundle` to spoil. Its manifest then vouches for the damage."""
    shutil.copytree(bundle, copy)
    yield copy
    write_manifest(copy, read_manifest(copy))


def spoil_weights(binary):
    """Scramble the densest stretch of a context binary, which holds weights and no structure."""
    data = np.fromfile(binary, np.uint8)
    blocks = data[: len(data) // 1024 * 1024].reshape(-1, 1024)
    dense = [n for n, block in enumerate(blocks) if len(np.unique(block)) > 160 and block.all()]
    dense = dense or sorted(range(len(blocks)), key=lambda n: -len(np.unique(blocks[n])))[:8]
    blocks[dense] = blocks[dense][:, ::-1]
    data.tofile(binary)


def by_name(checks):
    return {check["name"].rpartition("/")[2]: check for check in checks}


def failures(result):
    """The details of the failed checks, by name."""
    checks = by_name(result["checks"]).items()
    return {name: check["detail"] for name, check in checks if check["status"] == "failed"}


@contextmanager
def sshd(folder, options=""):
    """Yield the settings of a device behind OpenSSH's server, on loopback, with throwaway keys."""
    for key in ("host", "user key"):
        subprocess.run(["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd insists on it
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f'AuthorizedKeysFile "{folder}/user key.pub"\nAuthenticationMethods publickey\n'
        f"DisableForwarding yes\nSetEnv HOME={folder} PATH={folder}/bin:/usr/bin:/bin\n{options}"
    )
    (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"HostName 127.0.0.1\nHostKeyAlias board\nUserKnownHostsFile {folder}/known\n"
        "IdentitiesOnly yes\nIdentityAgent none\nKexAlgorithms curve25519-sha256\n"
    )
    server = subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / "log"])
    try:
        while "listening" not in (log := _text(folder / "log")):
            assert server.poll() is None, log
            time.sleep(0.02)
        yield {
            "transport": "ssh",
            "host": "board",
            "user": getpass.getuser(),
            "port": port,
            "identity_file": str(folder / "user key"),
            "ssh_config": str(folder / "ssh_config"),
            "python": sys.executable,
            "emulator": True,
        }
    finally:
        server.terminate()
        server.wait()


def _text(path):
    return path.read_text() if path.exists() else ""


@contextmanager
def weak_line(port, limit, *, stall=False):
    """Yield a port that leads to `port` until `limit` bytes were sent; then it drops or stalls."""
    over = threading.Event()

    def relay(listener):
        with (
            suppress(OSError),
            listener.accept()[0] as near,
            socket.create_connection(("127.0.0.1", port)) as far,
        ):
            sent = 0
            while sent < limit:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(4096)):
                    return
                (far if source is near else near).sendall(data)
                sent += len(data) * (source is near)
            if stall:
                over.wait()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            over.set()


def android(folder, *, soc="SC8380XP", qairt="2.51.0", net_run=None, prelude=""):
    """Write a stand-in adb and QAIRT SDK. Return the device's settings and the SDK's folder."""
    program(folder / "system/getprop", f"echo {soc}")
    program(folder / "system/uname", "echo aarch64")
    adb = program(
        folder / "adb",
        f"""{prelude}
[ "$1 $2" = "-s phone1" ] || {{ echo "adb: device '$2' not found"; exit 1; }}
shift 2
case $1 in
    shell) shift; cd {shlex.quote(str(folder))}; PATH="$PWD/system:$PATH" exec sh -c "$*" ;;
    push | pull) exec cp -r "$2" "$3" ;;
esac
exit 1""",
    )
    sdk = folder / "sdk"
    emulated = f'exec {shlex.join([sys.executable, __file__])} "$@"'
    program(sdk / "bin/aarch64-android/qnn-net-run", net_run or emulated)
    for library in ("Htp", "System", "HtpV73Stub"):
        program(sdk / f"lib/aarch64-android/libQnn{library}.so", "")
    program(sdk / "lib/hexagon-v73/unsigned/libQnnHtpV73Skel.so", "")
    reader = f'exec {shlex.quote(sys.executable)} -m npu_assets inspect "$@"'
    program(sdk / "bin/x86_64-linux-clang/qnn-context-binary-utility", reader)
    (sdk / "sdk.yaml").write_text(f"product: QAIRT\nversion: {qairt}\n")
    settings = {"transport": "adb", "adb": adb, "serial": "phone1", "emulator": True}
    return settings | {"folder": str(folder / AWKWARD)}, sdk


def graphs_of(binary):
    from npu_assets.qnn.inspect import describe
    from npu_assets.qnn.metadata import parse_metadata

    return parse_metadata(describe(binary), binary.name).graphs


def emulate(binary, graph, inputs):
    """One graph of a context binary, on Qualcomm's emulator."""
    import onnxruntime

    from npu_assets.qnn.provider import session_options
    from npu_assets.qnn.wrap import make_plain_wrapper

    wrapper = binary.with_name("emulated.onnx")
    make_plain_wrapper(graph, binary.name, "unknown", quantized_io=True).save(wrapper)
    session = onnxruntime.InferenceSession(wrapper, session_options({}, {}))
    wrapper.unlink()
    names = [tensor.name for tensor in graph.outputs]
    return dict(zip(names, session.run(names, inputs), strict=True))


def _net_run():
    parser = argparse.ArgumentParser()
    for flag in ("backend", "retrieve_context", "input_list", "output_dir"):
        parser.add_argument(f"--{flag}", required=True)
    for flag in ("input", "output"):
        parser.add_argument(f"--use_native_{flag}_files", action="store_true", required=True)
    args = parser.parse_args()
    assert Path(os.environ["LD_LIBRARY_PATH"], args.backend).is_file()
    assert Path(os.environ["ADSP_LIBRARY_PATH"], "libQnnHtpV73Skel.so").is_file()
    binary, results = Path(args.retrieve_context).resolve(), Path(args.output_dir, "Result_0")
    results.mkdir()
    for graph, listing in zip(graphs_of(binary), args.input_list.split(","), strict=True):
        if listing != "__":
            paths = dict(word.split(":=") for word in Path(listing).read_text().split())
            given = {
                t.name: np.fromfile(paths[t.name], t.dtype).reshape(t.shape) for t in graph.inputs
            }
            for name, values in emulate(binary, graph, given).items():
                values.tofile(results / f"{name.replace('/', '_')}_native.raw")


if __name__ == "__main__":
    _net_run()
