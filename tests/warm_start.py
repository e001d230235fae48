"""Starts the tests' Python processes by forking one that has imported torch, which saves seconds each.

`subprocess.Popen` goes through a *spare*: an idle child that forks whatever is asked of it. The new process
is handed to the caller as its true child, so pids, signals and exit statuses behave as usual. It gets a spare
of its own, for the processes that it starts in turn. Tests that are marked `cold` start Python as users do.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import importlib.util
import inspect
import os
import pickle
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import types
from contextlib import suppress
from pathlib import Path

COLD = "TEST_COLD_START"  # While this variable is set, nothing is forked.
# Python, torch or the C library reads these as it loads, so a process that changes one must start cold.
_READ_AT_START = (
    "PYTHON",
    "TORCH",
    "PYTORCH",
    "MALLOC",
    "LD_",
    "OMP_",
    "MKL_",
    "CUDA",
    "CXX",
    "NULL_GPU_COUNT",
)
_READ_LATER = ("PYTHONPATH", "TORCHELASTIC", "TORCH_NCCL", "TORCHINDUCTOR_CACHE_DIR", "OMP_NUM_THREADS")
MARK = "TEST_MARK"  # /proc shows the spare's environment, so a forked process takes this as its name.
_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_execute_child = subprocess.Popen._execute_child


class _Spare:
    def __init__(self, channel, settings):
        self._channel, self._settings = channel, settings
        self._owner, self._lock = os.getpid(), threading.Lock()

    def can_start(self, command, env):
        is_ours = os.getpid() == self._owner  # A forked worker is not the spare's parent.
        return is_ours and command and COLD not in env and _settings(env) == self._settings

    def start(self, request, descriptors):
        """The new process is the spare's orphan, which goes to the nearest ancestor that asks for those."""
        prctl = ctypes.CDLL(None).prctl
        with self._lock:
            prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                message = pickle.dumps((request, list(descriptors)))
                socket.send_fds(self._channel, [message], list(descriptors.values()))
                return int(self._channel.recv(32))
            finally:
                prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def install():
    """Call it once in the process that runs the tests."""
    # A real driver does not survive a fork.
    if sys.platform != "linux" or os.path.exists("/dev/nvidiactl"):
        return
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno())]
        quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **quiet)
    atexit.register(lambda: (process.kill(), process.wait()))
    _route_through(_Spare(ours, _settings(os.environ)))


def _settings(env):
    return {
        name: value
        for name, value in env.items()
        if name.startswith(_READ_AT_START) and not name.startswith(_READ_LATER)
    }


def _route_through(spare):
    def execute_child(popen, *arguments):
        call = inspect.signature(_execute_child).bind(popen, *arguments).arguments
        env = dict(os.environ if call["env"] is None else call["env"])
        command = not (call["shell"] or call["preexec_fn"]) and _python_arguments(call["args"])
        if not spare.can_start(command, env):
            return _execute_child(popen, *arguments)
        kept = call["pass_fds"] if call["close_fds"] else _inheritable()
        streams = enumerate(call[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        descriptors = {fd: fd for fd in kept} | {own: own if fd < 0 else fd for own, fd in streams}
        folder = os.path.abspath(call["cwd"] or os.getcwd())
        group = None if call["start_new_session"] else os.getpgrp()
        request = types.SimpleNamespace(
            arguments=command, env=env, folder=folder, group=group, umask=_umask()
        )
        popen.pid = spare.start(request, descriptors)
        popen._child_created = True
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        popen._close_pipe_fds(*(call[name] for name in ends))

    subprocess.Popen._execute_child = execute_child


def _python_arguments(args):
    """What follows `python` in the command, or None if it is another program or needs a cold start."""
    program, *rest = map(os.fspath, [args] if isinstance(args, str | os.PathLike) else args)
    if shutil.which(program) != sys.executable or not rest:
        return None
    rest = rest[rest[0] == "-u" :]
    asks_what_is_imported = rest[0] == "-c" and "sys.modules" in rest[1]
    return (
        rest if (rest[0] in ("-c", "-m") or os.path.isfile(rest[0])) and not asks_what_is_imported else None
    )


def _inheritable():
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own is closed by now.
            found += [fd] * os.get_inheritable(fd)
    return found


def _umask():
    return int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8)


def _keep_only(descriptors):
    """Give each descriptor the number that is its key, and close all others."""
    aside = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, 512) for number, fd in descriptors.items()}
    os.closerange(0, 512)
    for number, fd in aside.items():
        os.dup2(fd, number)
        os.close(fd)


def _serve(channel):
    """Returns only in a new process, with its request. The spare itself ends when its owner does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        message, fds, *_ = socket.recv_fds(channel, 1 << 20, 200)
        if not message:
            os._exit(0)
        (request, numbers), (reader, writer) = pickle.loads(message), os.pipe()
        if not (middle := os.fork()):
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == middle:
                os.sched_yield()
            os.setsid() if request.group is None else os.setpgid(0, request.group)
            os.write(writer, b"%d" % os.getpid())
            channel.detach()
            _keep_only(dict(zip(numbers, fds, strict=True)))
            return request
        os.waitpid(middle, 0)
        channel.send(os.read(reader, 32))
        for fd in (*fds, reader, writer):
            os.close(fd)


def _become(request):
    """Do what Python does between its start and the program's first line."""
    import numpy
    import torch

    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(request.env)
    if mark := request.env.get(MARK):
        ctypes.CDLL(None).prctl(_SET_NAME, mark.encode(), 0, 0, 0)
    os.chdir(request.folder)
    os.umask(request.umask)
    for fd, name in enumerate(("stdin", "stdout", "stderr")):  # The old ones remember other files.
        buffering, errors = (1, "backslashreplace") if fd == 2 else (-1, "surrogateescape")
        stream = open(fd, "w" if fd else "r", buffering, errors=errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    torch.default_generator.seed()
    numpy.random.seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    sys.path[:0] = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    sys.modules.pop("sitecustomize", None)
    importlib.invalidate_caches()
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")


def _run(first, *rest):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.path.insert(0, os.getcwd())
        sys.argv = list(rest)
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.path.insert(0, "")
        sys.argv = ["-c", *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv, main.__file__ = [first, *rest], os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


def _main():
    settings, channel = _settings(os.environ), socket.socket(fileno=int(sys.argv[1]))
    del sys.path[0]
    importlib.import_module("torch._dynamo")  # Every optimizer imports it.
    gc.freeze()
    while True:
        request = _serve(channel)
        ours, channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            break
        ours.close()
        nowhere = os.open(os.devnull, os.O_RDWR)
        _keep_only({0: nowhere, 1: nowhere, 2: nowhere, 3: channel.detach()})
        channel = socket.socket(fileno=3)
    channel.close()
    _route_through(_Spare(ours, settings))
    _become(request)
    _run(*request.arguments)


if __name__ == "__main__":
    _main()
